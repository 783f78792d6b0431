//! The names of tensors and of the modules that hold them.

use celer_core::Module;

/// What PEFT puts before the name of each module in an adapter's file.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";

/// A name without the prefixes that multimodal wrappers and PEFT put before it.
pub(crate) fn canonical(name: &str) -> String {
    let name = name.strip_prefix(PEFT_PREFIX).unwrap_or(name);
    match name.strip_prefix("model.language_model.") {
        Some(rest) => format!("model.{rest}"),
        None => name.strip_prefix("language_model.").unwrap_or(name).to_owned(),
    }
}

/// The same for a module that a config's quantization settings name. There are no tensors there to show the
/// [text model's root](crate::text_root), so this knows the other common ones.
pub(crate) fn canonical_in_config(name: &str) -> String {
    match ["backbone.", "model.text_model."].into_iter().find_map(|root| name.strip_prefix(root)) {
        Some(rest) => format!("model.{rest}"),
        None => canonical(name),
    }
}

/// What a vision tower with these [prefixes](celer_core::TowerArchitecture::prefixes) calls the tensor with this canonical
/// name, if it is one of its own.
pub(crate) fn in_tower(name: &str, prefixes: &[(&str, &str)]) -> Option<String> {
    let name = name.strip_prefix("model.").unwrap_or(name);
    prefixes.iter().find_map(|(stored, declared)| {
        let rest = name.strip_prefix(stored).filter(|rest| rest.starts_with('.'))?;
        Some([declared, rest].concat())
    })
}

/// The same for the tower of a module, which may have none.
pub(crate) fn in_own_tower(name: &str, module: &Module) -> Option<String> {
    in_tower(name, module.vision.as_ref()?.prefixes)
}

/// A name with each run of whole parts replaced, for each pair in turn.
pub(crate) fn renamed(name: String, renames: &[(&str, &str)]) -> String {
    renames.iter().fold(name, |name, (from, to)| {
        let dotted = format!(".{name}.").replace(&format!(".{from}."), &format!(".{to}."));
        dotted[1..dotted.len() - 1].to_owned()
    })
}

/// The module that holds the tensor `name`.
pub(crate) fn module_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

/// The name of the tensor `leaf` in the module that holds the tensor `name`.
pub(crate) fn sibling(name: &str, leaf: &str) -> String {
    format!("{}.{leaf}", module_of(name))
}

/// Puts a number, such as an expert's, in place of the `#` in a name.
pub(crate) fn numbered(name: &str, number: usize) -> String {
    name.replace('#', &number.to_string())
}

/// Whether a tensor or a module belongs to one of the model's layers.
pub(crate) fn is_in_layer(name: &str) -> bool {
    name.contains(".layers.") || name.starts_with("encoder.layer.")
}
