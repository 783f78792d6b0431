//! Nemotron-H and Nemotron 3. Each layer has just one block: Mamba-2, attention without RoPE, an MLP or a mixture of
//! experts. The MLPs have a squared ReLU and no gate.
//!
//! References:
//!
//! - [Nemotron-H: A Family of Accurate and Efficient Hybrid Mamba-Transformer Models](https://arxiv.org/abs/2504.03624)
//! - [`modeling_nemotron_h.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/nemotron_h/modeling_nemotron_h.py)

use celer_core::ops::{self, Activation};
use celer_core::{Alias, Architecture, Config, Graph, Origin, Value, Weights, inventory};
use celer_layers::{
    Attention, Block, Convolution, Decoder, Experts, Mamba2, Mlp, Norm, Projection, Result, current_name,
    linear,
};

inventory::submit! {
    Architecture::new(&["nemotron_h"], build)
        .with_turn_enders(&["<|im_end|>"])
        .with_aliases(&[
            Alias { usual: "rms_norm_eps", own: "layer_norm_epsilon" },
            Alias { usual: "layer_types", own: "layers_block_type" },
            // Early configs have these names.
            Alias { usual: "conv_kernel", own: "mamba_d_conv" },
            Alias { usual: "n_groups", own: "mamba_n_groups" },
            Alias { usual: "time_step_limit", own: "mamba_dt_limit" },
            Alias { usual: "use_conv_bias", own: "mamba_conv_bias" },
        ])
        .with_defaults(
            r#"{"conv_kernel": 4, "head_dim": 128, "layer_norm_epsilon": 1e-5, "mamba_head_dim": 64,
                "mamba_num_heads": 128, "mamba_proj_bias": false, "max_position_embeddings": 4096, "n_group": 1,
                "n_groups": 8, "norm_topk_prob": true, "num_experts": 8, "num_experts_per_tok": 2,
                "num_key_value_heads": 8, "routed_scaling_factor": 1.0, "ssm_state_size": 128, "topk_group": 1,
                "use_bias": false, "use_conv_bias": true}"#,
        )
}

/// The module of each layer's one block.
const MIXER: &str = "mixer";

#[derive(Clone, Copy)]
enum Mixer {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("mamba_hidden_act", "silu")?;
    config.only("mlp_hidden_act", "relu2")?;
    let mixers = mixers(config)?;
    let mut decoder =
        Decoder::with_table(&config.with("num_hidden_layers", mixers.len()), w, "model.embeddings")?;
    decoder.final_norm = "model.norm_f";

    let mut x = decoder.embed(g)?;
    for (layer, mixer) in decoder.layers().zip(mixers) {
        let block: &dyn Block = match mixer {
            Mixer::Mamba => &mamba(config)?,
            Mixer::Attention => &attention(config)?,
            Mixer::Mlp => &mlp(config, MIXER, "intermediate_size")?,
            Mixer::Experts => &LatentExperts::new(config)?,
        };
        if matches!(mixer, Mixer::Mlp | Mixer::Experts) {
            x = decoder.select_if_last(g, x, &layer)?;
        }
        x = decoder.add_block(g, x, &layer, "norm", block)?;
    }
    decoder.head(g, x)
}

/// Published configs have a letter for each layer, and transformers saves a list of names.
fn mixers(config: &Config) -> Result<Vec<Mixer>> {
    const PATTERN: &str = "hybrid_override_pattern";
    let (key, names): (_, Vec<String>) = match config.optional("layer_types")? {
        Some(names) => ("layer_types", names),
        None => (PATTERN, config.get::<String>(PATTERN)?.chars().map(String::from).collect()),
    };
    let mixer = |name: &String| match current_name(name) {
        "M" | "linear_attention" => Ok(Mixer::Mamba),
        "*" | "full_attention" => Ok(Mixer::Attention),
        "-" | "mlp" => Ok(Mixer::Mlp),
        "E" | "moe" => Ok(Mixer::Experts),
        _ => Err(config
            .invalid(key, format_args!("made of Mamba-2, attention, MLP and expert layers, not `{name}`"))),
    };
    names.iter().map(mixer).collect()
}

fn mamba(config: &Config) -> Result<Mamba2> {
    Ok(Mamba2 {
        name: MIXER,
        heads: config.count("mamba_num_heads")?,
        head_dim: config.count("mamba_head_dim")?,
        groups: config.count("n_groups")?,
        state_dim: config.count("ssm_state_size")?,
        conv: Convolution {
            taps: config.count("conv_kernel")?,
            bias: config.flag("use_conv_bias")?,
            silu: true,
        },
        bias: config.flag("use_bias")?,
        step_limits: Mamba2::step_limits(config)?,
        norm: Norm::new(config)?,
    })
}

fn attention(config: &Config) -> Result<Attention> {
    Ok(Attention { name: MIXER, qkv_bias: false, out_bias: false, ..Attention::without_rope(config)? })
}

fn mlp(config: &Config, name: &'static str, width_key: &str) -> Result<Mlp> {
    Ok(Mlp { bias: config.flag("mlp_bias")?, ..Mlp::squared_relu(name, config.width(width_key)?) })
}

/// A mixture whose routed experts may work in a narrower space than the residual stream's.
struct LatentExperts {
    routed: Experts,
    shared: Mlp,
    latent: Option<usize>,
}

impl LatentExperts {
    fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            routed: Experts {
                activation: Activation::Relu,
                gated: false,
                weights,
                ..Experts::balanced(config)?
            },
            shared: mlp(config, "shared_experts", "moe_shared_expert_intermediate_size")?,
            latent: config.maybe("moe_latent_size", Config::width)?,
        })
    }
}

impl Block for LatentExperts {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let (w, bias) = (layer.at(MIXER), self.shared.bias);
        let chosen = self.routed.choose(g, x, &w)?;
        let routed = match self.latent {
            None => self.routed.run(g, x, chosen, &w)?,
            Some(latent) => {
                let h = linear(g, x, w.at("fc1_latent_proj"), latent, bias)?;
                let h = self.routed.run(g, h, chosen, &w)?;
                linear(g, h, w.at("fc2_latent_proj"), g.shape(x).width, bias)?
            }
        };
        let shared = self.shared.apply(g, x, &w)?;
        g.op(ops::ADD, [routed, shared], 1.0)
    }
}

fn weights(each: &Projection) -> Origin {
    let mlx = each.module.at("switch_mlp").at(if each.half.is_some() { "fc1" } else { "fc2" });
    let stacked = each.module.at("experts").at(each.name);
    mlx.weight(&each.shape).or(each.one_by_one(each.name)).or(stacked.tensor(&each.shape))
}
