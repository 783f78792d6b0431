//! The flag that names LoRA adapters.

use std::path::PathBuf;

use celer::LoadOptions;

#[derive(clap::Args)]
pub(crate) struct AdapterArgs {
    /// A PEFT or mlx-lm LoRA folder
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
}

impl AdapterArgs {
    pub(crate) fn add_to(&self, options: &mut LoadOptions) {
        options.adapter = self.adapter.clone();
    }
}
