//! A kernel with its constants, arguments and bindings, from which its WGSL declarations are generated.

use std::fmt::Display;

use celer_core::{DType, View};
use celer_gpu_runtime::layout::{KernelStruct, StructLayout};
use celer_gpu_runtime::{Gate, StepShape, step};

use crate::buffer::{BINDING_ALIGNMENT, BufferId, SCRATCH, STEP_TABLE, SlicedBuffer, WORD_BYTES};
use crate::kernels;
use crate::source::{Source, Variant};

/// The fields of `args` that change from step to step. They come before a shader's own.
const STEP_ARGS: [&str; 5] = ["rows", "draws", "selected", "short_rows", "runs"];

/// The values of [`STEP_ARGS`], for an op with this many rows.
pub(crate) fn step_args(rows: usize, shape: &StepShape) -> [u32; STEP_ARGS.len()] {
    let sections = shape.sections();
    let values = [rows, sections.draws, sections.selected, sections.short_rows, sections.runs];
    values.map(|value| value as u32)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

/// A buffer from an offset on, as far as a binding can reach.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub(crate) buffer: BufferId,
    /// In bytes.
    pub(crate) offset: usize,
    access: Access,
}

impl Binding {
    fn whole(buffer: BufferId, access: Access) -> Self {
        Self { buffer, offset: 0, access }
    }
}

/// What a kernel loads from a sliced buffer at once.
#[derive(Clone, Copy)]
pub(crate) enum Element {
    Scalar(DType),
    Vec4(DType),
}

impl Element {
    fn wgsl_type(self) -> String {
        match self {
            Self::Scalar(dtype) => dtype.to_string(),
            Self::Vec4(dtype) => format!("vec4<{dtype}>"),
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Scalar(dtype) => dtype.bytes(),
            Self::Vec4(dtype) => 4 * dtype.bytes(),
        }
    }
}

/// A kernel, with everything that one dispatch gives it.
///
/// Each method declares a name for the kernel's WGSL to use, so the host and the kernel cannot disagree about a
/// binding's index or an argument's offset. Each set of constants is compiled separately, while shaders that
/// differ only in the values of their arguments and bindings share one pipeline.
///
/// Every kernel also has `args.rows`, the number of rows that its op has in the current step.
#[derive(Clone)]
pub struct Shader {
    pub(crate) kernel: Source,
    /// The shader's own fields of `args`, as bits.
    pub(crate) args: Vec<u32>,
    pub(crate) bindings: Vec<Binding>,
    includes: Vec<Source>,
    directives: &'static str,
    arg_fields: String,
    declarations: String,
}

impl Shader {
    /// Starts a shader whose workgroups have `threads` threads, and declares that as the constant `THREADS`.
    /// Every device allows at least 512.
    pub fn new(kernel: Source, threads: usize) -> Self {
        let shader = Self {
            kernel,
            args: Vec::new(),
            bindings: Vec::new(),
            includes: Vec::new(),
            directives: "",
            arg_fields: String::new(),
            declarations: String::new(),
        };
        shader.constant("THREADS", threads)
    }

    /// Declares a `u32` constant.
    pub fn constant(self, name: &str, value: usize) -> Self {
        self.define(name, format_args!("{value}u"))
    }

    /// Declares a constant whose value is any WGSL expression, such as a `bool`.
    pub fn define(self, name: &str, value: impl Display) -> Self {
        self.declare(&format!("const {name} = {value};"))
    }

    /// Adds the `u32` argument `args.NAME`. A value that is too large saturates.
    pub fn u32_arg(self, name: &str, value: usize) -> Self {
        self.arg(name, "u32", value.try_into().unwrap_or(u32::MAX))
    }

    /// Adds the `f32` argument `args.NAME`.
    pub fn f32_arg(self, name: &str, value: f32) -> Self {
        self.arg(name, "f32", value.to_bits())
    }

    /// Binds one of a call's inputs or outputs as an array of `f32`.
    ///
    /// For the name `x`, an element is `x[x_at(row) + col]`, and a row has `args.x_width` of them. The view may be
    /// `None`, and the constant `HAS_X` says whether there is one.
    pub fn value<'a>(self, name: &str, view: impl Into<Option<&'a View>>) -> Self {
        self.bind_view(name, "f32", view.into())
    }

    /// Does what [`value`](Self::value) does, for an input or output that holds `u32` indices.
    pub fn indices<'a>(self, name: &str, view: impl Into<Option<&'a View>>) -> Self {
        self.bind_view(name, "u32", view.into())
    }

    /// Binds a [table](crate::Builder::table) as a read-only array of `f32`. It may be `None`, and the constant
    /// `HAS_NAME` says whether there is one.
    pub fn table(self, name: &str, table: impl Into<Option<BufferId>>) -> Self {
        let table = table.into();
        // A binding needs a buffer even if it is never read.
        let binding = Binding::whole(table.unwrap_or(STEP_TABLE), Access::Read);
        self.declare_presence(name, table.is_some()).bind(name, "f32", binding)
    }

    /// Binds a whole buffer as a writable array of the WGSL type `element`.
    pub(crate) fn buffer(self, name: &str, element: &str, buffer: BufferId) -> Self {
        self.bind(name, element, Binding::whole(buffer, Access::ReadWrite))
    }

    /// Binds a value that is read four elements at a time, with `NAME_vec4(i)`. That is a single load if the value is
    /// `aligned`, meaning that `i` is always a multiple of four.
    pub(crate) fn vec4_value(self, name: &str, view: &View, aligned: bool) -> Self {
        let element = if aligned { "vec4f" } else { "f32" };
        let load = if aligned {
            format!("{name}[i / 4u]")
        } else {
            format!("vec4f({name}[i], {name}[i + 1u], {name}[i + 2u], {name}[i + 3u])")
        };
        self.bind_view(name, element, Some(view))
            .declare(&format!("fn {name}_vec4(i: u32) -> vec4f {{ return {load}; }}"))
    }

    /// Binds every slice of a buffer. A kernel reads element `i` of a unit with `NAME_load(unit, i)`, and writes it
    /// with `NAME_store(unit, i, value)`.
    pub(crate) fn sliced(
        mut self,
        name: &str,
        sliced: &SlicedBuffer,
        element: Element,
        access: Access,
    ) -> Self {
        let wgsl_type = element.wgsl_type();
        let mut loads = String::new();
        let mut stores = String::new();
        for (index, &buffer) in sliced.slices.iter().enumerate() {
            let first_unit = index * sliced.units_per_slice;
            let end_unit = first_unit + sliced.units_per_slice;
            let is_last = index + 1 == sliced.slices.len();
            let condition = if is_last { String::new() } else { format!("if unit < {end_unit}u") };
            let place = format!("{name}_{index}[(unit - {first_unit}u) * args.{name}_unit + i]");
            loads += &format!("{condition} {{ return {place}; }} ");
            stores += &format!("{condition} {{ {place} = value; return; }} ");
            self = self.bind(&format!("{name}_{index}"), &wgsl_type, Binding::whole(buffer, access));
        }
        if access == Access::ReadWrite {
            self = self
                .declare(&format!("fn {name}_store(unit: u32, i: u32, value: {wgsl_type}) {{ {stores}}}"));
        }
        self.u32_arg(&format!("{name}_unit"), sliced.unit_bytes / element.bytes())
            .declare(&format!("fn {name}_load(unit: u32, i: u32) -> {wgsl_type} {{ {loads}}}"))
    }

    /// Binds the step table, and includes the functions of step_table.wgsl, which read it.
    pub(crate) fn step_table(self) -> Self {
        self.bind("step_table", "u32", Binding::whole(STEP_TABLE, Access::Read))
            .declare_offsets("ROW", step::Row::LAYOUT)
            .declare_offsets("RUN", step::QueryRun::LAYOUT)
            .constant("CHOSEN_FLAG", step::CHOSEN as usize)
            .constant("NO_FEATURES", step::NO_FEATURES as usize)
            .constant("GRID_COLUMN_BITS", step::GRID_COLUMN_BITS as usize)
            .include(kernels::STEP_TABLE)
    }

    /// Gives a kernel what activation.wgsl needs.
    pub(crate) fn activation(self, gate: Gate) -> Self {
        self.define("ACTIVATION", gate.name).f32_arg("alpha", gate.alpha).f32_arg("limit", gate.limit)
    }

    /// Declares the cooperative matrices in `Accumulator += FragmentA * FragmentB`, each with `size` rows and columns.
    pub(crate) fn cooperative_matrices(self, size: usize) -> Self {
        // naga wants them in control flow that is uniform over the workgroup, but the APIs ask that only of a subgroup.
        let directives = "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        let matrix = format!("coop_mat{size}x{size}");
        Self { directives, ..self }
            .constant("FRAGMENT_SIZE", size)
            .alias("FragmentA", format_args!("{matrix}<f16, A>"))
            .alias("FragmentB", format_args!("{matrix}<f16, B>"))
            .alias("Accumulator", format_args!("{matrix}<f32, C>"))
    }

    pub(crate) fn alias(self, name: &str, wgsl_type: impl Display) -> Self {
        self.declare(&format!("alias {name} = {wgsl_type};"))
    }

    /// Includes a source that the kernel does not always need, or one of several that define the same functions.
    pub(crate) fn include(mut self, source: Source) -> Self {
        self.includes.push(source);
        self
    }

    /// The part of this shader that decides what is compiled.
    pub(crate) fn variant(&self) -> Variant {
        let mut header = format!("enable f16;\n{}struct Args {{ ", self.directives);
        for name in STEP_ARGS {
            header += &format!("{name}: u32, ");
        }
        header += &format!("{}}}\nvar<immediate> args: Args;\n{}", self.arg_fields, self.declarations);
        Variant {
            kernel: self.kernel,
            includes: self.includes.clone(),
            header,
            writable: self.bindings.iter().map(|binding| binding.access == Access::ReadWrite).collect(),
            arg_bytes: WORD_BYTES * (STEP_ARGS.len() + self.args.len()),
        }
    }

    fn declare(mut self, declaration: &str) -> Self {
        self.declarations.push_str(declaration);
        self.declarations.push('\n');
        self
    }

    fn declare_presence(self, name: &str, present: bool) -> Self {
        self.define(&format!("HAS_{}", name.to_uppercase()), present)
    }

    /// Declares a struct's length as `PREFIX_WORDS`, and the word at which each field starts as `PREFIX_FIELD`.
    pub(crate) fn declare_offsets(mut self, prefix: &str, layout: &StructLayout) -> Self {
        for field in layout.fields {
            self =
                self.constant(&format!("{prefix}_{}", field.name.to_uppercase()), field.offset / WORD_BYTES);
        }
        self.constant(&format!("{prefix}_WORDS"), layout.size / WORD_BYTES)
    }

    fn arg(mut self, name: &str, wgsl_type: &str, bits: u32) -> Self {
        self.arg_fields += &format!("{name}: {wgsl_type}, ");
        self.args.push(bits);
        self
    }

    fn bind(mut self, name: &str, element: &str, binding: Binding) -> Self {
        let index = self.bindings.len();
        let access = match binding.access {
            Access::Read => "read",
            Access::ReadWrite => "read_write",
        };
        self.bindings.push(binding);
        self.declare(&format!("@group(0) @binding({index}) var<storage, {access}> {name}: array<{element}>;"))
    }

    fn bind_view(self, name: &str, element: &str, view: Option<&View>) -> Self {
        // A binding cannot start just anywhere, so the kernel skips from its start to the view's.
        let offset = view.map_or(0, |view| view.offset);
        let skipped = offset % BINDING_ALIGNMENT;
        // wgpu lets a dispatch use a buffer in only one way, and inputs share the scratch buffer with outputs.
        let binding = Binding { buffer: SCRATCH, offset: offset - skipped, access: Access::ReadWrite };
        self.declare_presence(name, view.is_some())
            .bind(name, element, binding)
            .u32_arg(&format!("{name}_start"), skipped / WORD_BYTES)
            .u32_arg(&format!("{name}_stride"), view.map_or(0, |view| view.stride))
            .u32_arg(&format!("{name}_width"), view.map_or(0, |view| view.width))
            .declare(&format!(
                "fn {name}_at(row: u32) -> u32 {{ return args.{name}_start + row * args.{name}_stride; }}"
            ))
    }
}
