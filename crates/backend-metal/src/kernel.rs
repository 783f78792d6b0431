//! A kernel with its constants, arguments and bindings, from which its WGSL declarations are written.

use std::fmt::Display;

use celer_core::{DType, View};
use celer_gpu_runtime::Gate;
use celer_gpu_runtime::StepShape;
use celer_gpu_runtime::step::Sections;

use crate::blueprint::{BATCH, BufferId, SCRATCH, Sliced};
use crate::source::Source;

/// Every adapter takes a binding that starts at a multiple of this.
const BINDING_ALIGNMENT: usize = 256;

/// The arguments that change from step to step, which come before a kernel's own.
const STEP_ARGS: [&str; 5] = ["rows", "draws", "selected", "short_rows", "runs"];

/// What a dispatch's size may depend on.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) shape: StepShape,
    /// The rows of the dispatch's op: tokens or outputs.
    pub(crate) rows: usize,
    /// The most positions that any of the sequences has.
    pub(crate) longest: usize,
}

impl Step {
    /// The values of [`STEP_ARGS`].
    pub(crate) fn args(&self) -> [u32; STEP_ARGS.len()] {
        let Sections { draws, selected, short_rows, runs, .. } = self.shape.sections();
        [self.rows, draws, selected, short_rows, runs].map(|value| value as u32)
    }
}

/// A buffer from an offset on, as far as a binding reaches.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub(crate) buffer: BufferId,
    pub(crate) offset: usize,
    writable: bool,
}

/// Constants make a new variant to compile; arguments and bindings don't.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub(crate) file: &'static str,
    pub(crate) args: Vec<u32>,
    pub(crate) bindings: Vec<Binding>,
    chosen: Option<&'static str>,
    directives: &'static str,
    declarations: String,
    fields: String,
}

impl Kernel {
    pub(crate) fn new(file: &'static str, threads: usize) -> Self {
        let (args, bindings, directives, declarations, fields) = Default::default();
        let kernel = Self { file, args, bindings, chosen: None, directives, declarations, fields };
        kernel.constant("THREADS", threads).bind("batch", "u32", BATCH, 0, false)
    }

    pub(crate) fn source(&self) -> Source {
        let Self { directives, declarations, fields, .. } = self;
        let step_fields = STEP_ARGS.map(|name| format!("{name}: u32, ")).concat();
        let args = format!("struct Args {{ {step_fields}{fields}}}\nvar<immediate> args: Args;");
        Source {
            file: self.file,
            chosen: self.chosen,
            header: format!("enable f16;\n{directives}{args}\n{declarations}"),
            writable: self.bindings.iter().map(|binding| binding.writable).collect(),
            arg_bytes: 4 * (STEP_ARGS.len() + self.args.len()),
        }
    }

    /// Includes one of several snippets that define the same functions.
    pub(crate) fn choose(self, snippet: &'static str) -> Self {
        Self { chosen: Some(snippet), ..self }
    }

    fn declare(mut self, declaration: impl AsRef<str>) -> Self {
        self.declarations.extend([declaration.as_ref(), "\n"]);
        self
    }

    /// A constant with any WGSL expression for its value.
    pub(crate) fn define(self, name: &str, value: impl Display) -> Self {
        self.declare(format!("const {name} = {value};"))
    }

    pub(crate) fn constant(self, name: &str, value: usize) -> Self {
        self.define(name, format_args!("{value}u"))
    }

    pub(crate) fn alias(self, name: &str, meaning: impl Display) -> Self {
        self.declare(format!("alias {name} = {meaning};"))
    }

    /// Declares cooperative matrices of `SIDE` rows and columns, where `Sums += Left * Right`.
    pub(crate) fn cooperative(self, side: usize) -> Self {
        // naga wants these in flow that is uniform over the workgroup, where the APIs ask it only of the subgroup.
        let directives = "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        let types = [("Left", "f16, A"), ("Right", "f16, B"), ("Sums", "f32, C")];
        types.into_iter().fold(Self { directives, ..self }.constant("SIDE", side), |kernel, (name, of)| {
            kernel.alias(name, format_args!("coop_mat{side}x{side}<{of}>"))
        })
    }

    /// What gate.wgsl needs.
    pub(crate) fn gate(self, gate: Gate) -> Self {
        self.define("GATE", gate.name).float("alpha", gate.alpha).float("limit", gate.limit)
    }

    fn arg(mut self, name: &str, kind: &str, bits: u32) -> Self {
        self.fields.extend([name, ": ", kind, ", "]);
        self.args.push(bits);
        self
    }

    /// Adds `args.name`. A value that is too large becomes the largest.
    pub(crate) fn int(self, name: &str, value: usize) -> Self {
        self.arg(name, "u32", value.try_into().unwrap_or(u32::MAX))
    }

    pub(crate) fn float(self, name: &str, value: f32) -> Self {
        self.arg(name, "f32", value.to_bits())
    }

    fn bind(mut self, name: &str, element: &str, buffer: BufferId, offset: usize, writable: bool) -> Self {
        let (index, access) = (self.bindings.len(), if writable { "read_write" } else { "read" });
        self.bindings.push(Binding { buffer, offset, writable });
        self.declare(format!("@group(0) @binding({index}) var<storage, {access}> {name}: array<{element}>;"))
    }

    /// Binds a buffer that kernels write.
    pub(crate) fn buffer(self, name: &str, element: &str, buffer: BufferId) -> Self {
        self.bind(name, element, buffer, 0, true)
    }

    /// Binds a small table of f32, which may be absent.
    pub(crate) fn table(self, name: &str, buffer: impl Into<Option<BufferId>>) -> Self {
        let buffer = buffer.into();
        self.presence(name, buffer.is_some()).bind(name, "f32", buffer.unwrap_or(BATCH), 0, false)
    }

    fn presence(self, name: &str, present: bool) -> Self {
        self.define(&format!("HAS_{}", name.to_uppercase()), present)
    }

    /// Binds a value in scratch memory, which may be absent. wgpu lets a dispatch use a buffer in one way only,
    /// so inputs are writable too.
    fn place(self, name: &str, element: &str, view: Option<&View>) -> Self {
        let (offset, stride, width) = view.map_or((0, 0, 0), |view| (view.offset, view.stride, view.width));
        let skipped = offset % BINDING_ALIGNMENT;
        self.presence(name, view.is_some())
            .bind(name, element, SCRATCH, offset - skipped, true)
            .int(&format!("{name}_start"), skipped / 4)
            .int(&format!("{name}_stride"), stride)
            .int(&format!("{name}_width"), width)
            .declare(format!(
                "fn {name}_at(row: u32) -> u32 {{ return args.{name}_start + row * args.{name}_stride; }}"
            ))
    }

    pub(crate) fn value<'a>(self, name: &str, view: impl Into<Option<&'a View>>) -> Self {
        self.place(name, "f32", view.into())
    }

    pub(crate) fn indices<'a>(self, name: &str, view: impl Into<Option<&'a View>>) -> Self {
        self.place(name, "u32", view.into())
    }

    /// Binds a value that is read with `name_four(i)`, in one load if `i` is always `aligned` to four.
    pub(crate) fn wide_value(self, name: &str, view: &View, aligned: bool) -> Self {
        let (element, four) = match aligned {
            true => ("vec4f", format!("{name}[i / 4u]")),
            false => ("f32", format!("vec4f({name}[i], {name}[i + 1u], {name}[i + 2u], {name}[i + 3u])")),
        };
        self.place(name, element, Some(view))
            .declare(format!("fn {name}_four(i: u32) -> vec4f {{ return {four}; }}"))
    }

    /// Binds every slice of an array of units, as `lanes` of `dtype` at a time. Kernels reach an element with
    /// `name_load(unit, i)` and, if it is writable, `name_store(unit, i, value)`.
    pub(crate) fn sliced(
        mut self,
        name: &str,
        sliced: &Sliced,
        (dtype, lanes): (DType, usize),
        writable: bool,
    ) -> Self {
        let element = if lanes == 1 { dtype.to_string() } else { format!("vec{lanes}<{dtype}>") };
        let (mut loads, mut stores) = (String::new(), String::new());
        for (index, &buffer) in sliced.slices.iter().enumerate() {
            let (first, end) = (index * sliced.slice_units, (index + 1) * sliced.slice_units);
            let place = format!("{name}_{index}[(unit - {first}u) * args.{name}_unit + i]");
            let test =
                if index + 1 < sliced.slices.len() { format!("if unit < {end}u") } else { String::new() };
            loads += &format!("{test} {{ return {place}; }} ");
            stores += &format!("{test} {{ {place} = value; return; }} ");
            self = self.bind(&format!("{name}_{index}"), &element, buffer, 0, writable);
        }
        if writable {
            self =
                self.declare(format!("fn {name}_store(unit: u32, i: u32, value: {element}) {{ {stores}}}"));
        }
        self.int(&format!("{name}_unit"), sliced.unit_bytes / (lanes * dtype.bytes()))
            .declare(format!("fn {name}_load(unit: u32, i: u32) -> {element} {{ {loads}}}"))
    }
}
