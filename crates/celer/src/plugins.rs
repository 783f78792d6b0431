//! The backends and model families that are linked in. The linker drops a crate that no code names.

#![allow(unexpected_cfgs, reason = "cargo-fuzz sets `fuzzing`")]

use celer_backend_cpu as _;
#[cfg(not(fuzzing))]
use celer_backend_cuda as _;
#[cfg(not(fuzzing))]
use celer_backend_metal as _;
#[cfg(not(fuzzing))]
use celer_backend_rocm as _;

use celer_bert as _;
use celer_deepseek_v3 as _;
use celer_deepseek_v4 as _;
use celer_deepseek_v32 as _;
use celer_eagle3 as _;
use celer_gemma as _;
use celer_gemma4 as _;
use celer_glm4_moe as _;
use celer_gpt_oss as _;
use celer_granite as _;
use celer_idefics3 as _;
use celer_iquest as _;
use celer_lfm2 as _;
use celer_llama3 as _;
use celer_minimax_m2 as _;
use celer_mistral3 as _;
use celer_mixtral as _;
use celer_modernbert as _;
use celer_muse_glimmer as _;
use celer_nemotron_h as _;
use celer_nomic_bert as _;
use celer_olmo3 as _;
use celer_phi3 as _;
use celer_qwen2 as _;
use celer_qwen3 as _;
use celer_qwen3_5 as _;
use celer_qwen3_vl as _;
use celer_qwen4_exp as _;
use celer_smollm3 as _;
