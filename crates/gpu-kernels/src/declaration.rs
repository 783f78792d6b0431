//! Writes the C++ declaration of a struct that the host has laid out.
//!
//! The result is a macro, which `HOST_FIELDS` in common.cuh expands inside the kernel's own struct. The kernel
//! can then give that struct methods and template parameters, and put it after the types that it needs.

use celer_gpu_runtime::layout::{Field, FieldKind, StructLayout};

/// A one-line macro with the struct's fields, and with assertions that the compiler lays them out as the host did.
pub(crate) fn fields_macro(layout: &StructLayout) -> String {
    let name = layout.name;
    let mut members = String::new();
    let mut checks = format!("static_assert(sizeof({name}) == {});", layout.size);
    for field in layout.fields {
        members += &member(field);
        checks += &format!(" CHECK_FIELD({name}, {}, {}, {});", field.name, field.offset, field.size);
        // A template's assertions are evaluated only if something calls the function that holds them.
        if let FieldKind::Struct(_) = field.kind {
            checks += &format!(" decltype({})::check_layout();", field.name);
        }
    }
    format!("#define FIELDS_OF_{name} {members}DEVICE static void check_layout() {{ {checks} }}\n")
}

/// The struct that a field holds, alone or in an array.
pub(crate) fn inner_struct(kind: FieldKind) -> Option<&'static StructLayout> {
    match kind {
        FieldKind::Struct(layout) => Some(layout),
        FieldKind::Array(element, _) => inner_struct(*element),
        FieldKind::Number(_) | FieldKind::Pointer => None,
    }
}

fn member(field: &Field) -> String {
    let mut kind = field.kind;
    let mut lengths = String::new();
    let element = loop {
        match kind {
            FieldKind::Array(element, len) => {
                lengths += &format!("[{len}]");
                kind = *element;
            }
            // common.cuh gives the numbers their Rust names.
            FieldKind::Number(name) => break name,
            FieldKind::Pointer => break "void*",
            FieldKind::Struct(layout) => break layout.name,
        }
    };
    format!("{} {}{lengths}; ", field.spelling.unwrap_or(element), field.name)
}

#[cfg(test)]
mod tests {
    use celer_gpu_runtime::kernel_struct;
    use celer_gpu_runtime::layout::KernelStruct;

    use super::*;
    use crate::address::Address;

    kernel_struct! {
        struct InnerArg as Inner {
            count: i32,
        }

        struct Outer {
            grid: [[u16; 3]; 1],
            gain: Address as "const float*",
            inner: InnerArg,
        }
    }

    #[test]
    fn a_declaration_has_each_field_and_asserts_its_place() {
        assert_eq!(
            fields_macro(Outer::LAYOUT),
            "#define FIELDS_OF_Outer u16 grid[1][3]; const float* gain; Inner inner; \
             DEVICE static void check_layout() { static_assert(sizeof(Outer) == 24); \
             CHECK_FIELD(Outer, grid, 0, 6); CHECK_FIELD(Outer, gain, 8, 8); \
             CHECK_FIELD(Outer, inner, 16, 4); decltype(inner)::check_layout(); }\n"
        );
    }
}
