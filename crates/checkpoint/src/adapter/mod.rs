//! LoRA adapters ([Hu et al.](https://arxiv.org/abs/2106.09685)). The base weights stay as they are,
//! quantized or not, and each adapted op gains a low-rank path beside it.

mod changes;
mod factor_stacks;
mod fixed;
mod folder;
mod named;
mod peft;
mod stacked;

pub(crate) use self::fixed::apply;
pub(crate) use self::named::add_named;
