//! Where a checkpoint keeps its text model. Wrappers put it under any prefix, while families call it `model`.

use std::collections::BTreeSet;

use celer_core::Module;

use crate::towers::is_tower;

/// The prefix, with its dot, under which a file has the text model's `layers`.
pub(crate) struct TextRoot(String);

const USUAL: &str = "model.";
const HEAD: &str = "lm_head.";

impl TextRoot {
    /// The root among some canonical names, if `module` expects the usual one and there is just one other.
    pub(crate) fn find<'a>(module: &Module, names: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut declared = module.declared().iter().map(|(_, declared)| declared.origin.name());
        declared.find(|name| prefix_of_layers(name) == Some(USUAL))?;

        let prefixes: BTreeSet<_> = names.filter_map(prefix_of_layers).collect();
        let candidates =
            Vec::from_iter(prefixes.into_iter().filter(|prefix| !prefix.split('.').any(is_tower)));
        match candidates[..] {
            [prefix] if prefix != USUAL => Some(Self(prefix.to_owned())),
            _ => None,
        }
    }

    /// What a family calls the tensor `name`. The head and the towers may lie in any module that holds the root.
    pub(crate) fn rename(&self, name: &str) -> String {
        if let Some(rest) = name.strip_prefix(&self.0) {
            let stays = rest.starts_with(HEAD) || rest.starts_with(USUAL);
            return if stays { rest.to_owned() } else { format!("{USUAL}{rest}") };
        }
        let mut parents = self.0.rmatch_indices('.').map(|(dot, _)| &self.0[..=dot]);
        parents.find_map(|parent| name.strip_prefix(parent)).unwrap_or(name).to_owned()
    }
}

/// What comes before the first `layers` in a name.
fn prefix_of_layers(name: &str) -> Option<&str> {
    if name.starts_with("layers.") { Some("") } else { name.find(".layers.").map(|dot| &name[..=dot]) }
}
