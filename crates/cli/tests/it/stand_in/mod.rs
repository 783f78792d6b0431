//! The ROCm backend as its users meet it, with the stand-in HIP runtime for a GPU.

mod device;
mod first_use;
mod fusions;
mod kernels;
mod pretend_gpu;

use std::fs;
use std::path::Path;

use celer_hip_stand_in::Card;

use crate::fixture::{Place, Run};

/// A checkpoint and a card of their own.
struct Machine(Place);

/// What a run printed, and the calls that the runtime saw.
struct Seen {
    run: Run,
    calls: String,
}

impl Machine {
    fn new(case: &str) -> Self {
        Self::with(case, Card::new("gfx1151"))
    }

    fn with(case: &str, card: Card) -> Self {
        let place = Place::with(case);
        place.write("hip/calls.log", "");
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip-stand-in");
        Card { logs: true, ..card }.install_in(&cache, &place.path("hip")).unwrap();
        Self(place)
    }

    /// `variables` is as a shell would have it.
    fn run(&self, variables: &str, args: &str) -> Seen {
        let mut command = self.0.command(&format!("{args} --backend rocm"));
        command.env("PATH", env!("PATH")).env("CELER_HIP_DIR", self.0.path("hip"));
        let kernels = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
        turn_check_off(&kernels);
        command.env("CELER_CACHE_DIR", kernels);
        command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        self.0.write("hip/calls.log", "");
        let run = Run::of(&mut command);
        Seen { run, calls: fs::read_to_string(self.0.path("hip/calls.log")).unwrap() }
    }

    /// Scores `rows` tokens, `width` at a time, and dumps their logits.
    fn try_score(&self, variables: &str, rows: usize, width: usize) -> Seen {
        let ids = Vec::from_iter((0..rows).map(|at| (3 + at * 37 % 251).to_string())).join(",");
        self.run(variables, &format!("logit-trace -m model --ids {ids} --width {width} --dump dump"))
    }

    /// One step of this many rows, which must succeed.
    #[track_caller]
    fn step(&self, variables: &str, rows: usize) -> Seen {
        let seen = self.try_score(variables, rows, rows);
        assert_eq!(seen.run.code, Some(0), "{variables}: {}", seen.run.stderr);
        seen
    }

    #[track_caller]
    fn logits(&self, variables: &str, rows: usize, width: usize) -> Vec<u8> {
        self.try_score(variables, rows, width).run.ok();
        self.0.read("dump")
    }
}

/// The check at first use would add its own launches to those that a test looks for.
fn turn_check_off(cache: &Path) {
    fs::create_dir_all(cache.join("gpu-checks")).unwrap();
    fs::write(cache.join("gpu-checks/off"), "").unwrap();
}

impl Seen {
    /// The numbers of each call that starts with these words.
    fn calls(&self, words: &str) -> Vec<Vec<usize>> {
        let rests = self.calls.lines().filter_map(|line| line.strip_prefix(words));
        let whole = rests.filter(|rest| rest.is_empty() || rest.starts_with(' '));
        whole.map(|rest| rest.split_whitespace().filter_map(|word| word.parse().ok()).collect()).collect()
    }

    fn called(&self, words: &str) -> bool {
        !self.calls(words).is_empty()
    }

    /// Which of these kernels ran.
    fn among(&self, kernels: &str) -> String {
        Vec::from_iter(kernels.split(' ').filter(|kernel| self.called(&format!("launch {kernel}")))).join(" ")
    }

    /// The threads in a block of a kernel's first launch.
    fn threads(&self, kernel: &str) -> usize {
        self.calls(&format!("launch {kernel}"))[0][3]
    }
}
