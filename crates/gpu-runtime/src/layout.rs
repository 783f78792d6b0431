//! Structs that the host writes and a kernel reads.
//!
//! Such a struct is declared once, with [`kernel_struct!`](crate::kernel_struct). That records its
//! [`StructLayout`], from which a backend generates the kernel's declaration, so the two can't disagree.

/// The fields of a struct, as the host lays them out.
#[derive(Debug, PartialEq, Eq)]
pub struct StructLayout {
    /// What kernels call the struct.
    pub name: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

#[derive(Debug, PartialEq, Eq)]
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
    pub kind: FieldKind,
    /// The type in the kernel's own words, where it says more than `kind` does, such as what a pointer points to.
    /// For an array, this is the type of an element.
    pub spelling: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldKind {
    /// A number, with its name in Rust.
    Number(&'static str),
    /// An address in device memory.
    Pointer,
    Array(&'static FieldKind, usize),
    Struct(&'static StructLayout),
}

/// A type that a kernel can be given, alone or as a field.
pub trait KernelValue: Copy {
    const KIND: FieldKind;

    /// Writes the value at the start of `bytes`, and leaves any padding as it is.
    fn write(&self, bytes: &mut [u8]);

    /// The value's bytes, with zeros for its padding.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; size_of::<Self>()];
        self.write(&mut bytes);
        bytes
    }
}

/// A struct that was declared with [`kernel_struct!`](crate::kernel_struct).
pub trait KernelStruct: KernelValue {
    const LAYOUT: &'static StructLayout;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl KernelValue for $number {
            const KIND: FieldKind = FieldKind::Number(stringify!($number));

            fn write(&self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, i32, f32);

impl<T: KernelValue, const N: usize> KernelValue for [T; N] {
    const KIND: FieldKind = FieldKind::Array(&T::KIND, N);

    fn write(&self, bytes: &mut [u8]) {
        for (index, element) in self.iter().enumerate() {
            element.write(&mut bytes[index * size_of::<T>()..]);
        }
    }
}

/// Declares structs that the host and a kernel share. Each is `#[repr(C)]`, `Clone` and `Copy`.
///
/// A field may be any [`KernelValue`](crate::layout::KernelValue): a number, a device address, an array, or
/// another such struct. Padding needs no field of its own.
///
/// After a struct's name, `as` gives the name that kernels know it by, if that differs. After a field's type, `as`
/// spells the type for the kernel, such as `weights: Address as "const float*"`.
///
/// ```
/// use celer_gpu_runtime::kernel_struct;
/// use celer_gpu_runtime::layout::{KernelStruct, KernelValue};
///
/// kernel_struct! {
///     struct WindowArg as Window {
///         first: u8,
///         len: u16,
///     }
/// }
///
/// assert_eq!(WindowArg::LAYOUT.name, "Window");
/// assert_eq!(WindowArg::LAYOUT.fields[1].offset, 2);
/// assert_eq!(WindowArg { first: 7, len: 258 }.to_bytes(), [7, 0, 2, 1]);
/// ```
#[macro_export]
macro_rules! kernel_struct {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(as $kernel_name:ident)? {
            $(
                $(#[$field_attribute:meta])*
                $field_visibility:vis $field:ident: $type:ty $(as $spelling:literal)?
            ),+ $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)+
        }

        impl $crate::layout::KernelStruct for $name {
            const LAYOUT: &'static $crate::layout::StructLayout = &$crate::layout::StructLayout {
                name: $crate::kernel_struct!(@first $(stringify!($kernel_name),)? stringify!($name)),
                size: ::std::mem::size_of::<$name>(),
                fields: &[$($crate::layout::Field {
                    name: stringify!($field),
                    offset: ::std::mem::offset_of!($name, $field),
                    size: ::std::mem::size_of::<$type>(),
                    kind: <$type as $crate::layout::KernelValue>::KIND,
                    spelling: $crate::kernel_struct!(@first $(Some($spelling),)? None),
                }),+],
            };
        }

        impl $crate::layout::KernelValue for $name {
            const KIND: $crate::layout::FieldKind =
                $crate::layout::FieldKind::Struct(<Self as $crate::layout::KernelStruct>::LAYOUT);

            fn write(&self, bytes: &mut [u8]) {
                $($crate::layout::KernelValue::write(
                    &self.$field,
                    &mut bytes[::std::mem::offset_of!($name, $field)..],
                );)+
            }
        }
    )+};
    // An optional part of the declaration if it is there, and otherwise its default.
    (@first $first:expr $(, $default:expr)?) => {
        $first
    };
}
