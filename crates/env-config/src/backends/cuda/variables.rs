//! The CUDA backend's variables.

use crate::parser::Parser;
use crate::variable::{Effect, Section};
use crate::variables;

const SECTION: Section = Section { title: "CUDA backend", subtitle: None, order: 40 };

variables! {
    SECTION => {
        CELER_CUDA_ARCH: Debug, Load {
            parser: Parser::OneOf { words: &["native", "sm_80"], unset: Some("native") },
            default: "`native`",
            purpose: "`sm_80` makes a newer GPU use only the kernels that an A100 has.",
            effect: Effect::Sets("portable"),
        }
        CELER_CUDA_SHARED_MEMORY: Debug, Load {
            parser: Parser::OneOf { words: &["native", "99K"], unset: Some("native") },
            default: "`native`",
            purpose: "`99K` gives a block only the shared memory that it has on an RTX 30, 40 or 50 series card.",
            effect: Effect::Sets("shared_memory_limit"),
        }
        CELER_NVRTC_DIR: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The folder that holds NVRTC, the run-time compiler. It is tried before those below.",
            effect: Effect::Sets("nvrtc_dirs"),
        }
        CUDA_HOME: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "A CUDA toolkit, whose `lib64` and `lib` are searched for NVRTC.",
            effect: Effect::Sets("nvrtc_dirs"),
        }
        CUDA_PATH: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The same as `CUDA_HOME`, and searched after it.",
            effect: Effect::Sets("nvrtc_dirs"),
        }
        CONDA_PREFIX: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The active conda environment, whose `lib` and pip packages are searched for NVRTC and HIP.",
            effect: Effect::Sets("nvrtc_dirs"),
        }
        VIRTUAL_ENV: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The active Python environment, whose pip packages are searched for NVRTC.",
            effect: Effect::Sets("nvrtc_dirs"),
        }
        PYTHONUSERBASE: Stable, Load {
            parser: Parser::Path,
            default: "`~/.local`",
            purpose: "Where `pip install --user` puts packages, which are searched for NVRTC.",
            effect: Effect::Sets("nvrtc_dirs"),
        }
    }
}
