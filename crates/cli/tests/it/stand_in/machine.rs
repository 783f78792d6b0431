//! Runs the command on a stand-in GPU, and reads back the calls that it made.

use std::fs;
use std::path::Path;

use celer_hip_stand_in::Card;

use crate::fixture::{Place, Run};

/// A checkpoint and a card of their own.
pub(super) struct Machine {
    pub(super) place: Place,
}

/// What a run printed, and the calls that the runtime saw.
pub(super) struct Seen {
    pub(super) run: Run,
    pub(super) calls: String,
}

impl Machine {
    pub(super) fn new(case: &str) -> Self {
        Self::with(case, Card::new("gfx1151"))
    }

    pub(super) fn with(case: &str, card: Card) -> Self {
        let place = Place::with(case);
        place.write("hip/calls.log", "");
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip-stand-in");
        Card { logs: true, ..card }.install_in(&cache, &place.path("hip")).unwrap();
        Self { place }
    }

    /// `variables` is as a shell would have it.
    pub(super) fn run(&self, variables: &str, args: &str) -> Seen {
        let mut command = self.place.command(&format!("{args} --backend rocm"));
        command.env("PATH", env!("PATH")).env("CELER_HIP_DIR", self.place.path("hip"));
        let kernels = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
        turn_check_off(&kernels);
        command.env("CELER_CACHE_DIR", kernels);
        command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        self.place.write("hip/calls.log", "");
        let run = Run::of(&mut command);
        Seen { run, calls: fs::read_to_string(self.place.path("hip/calls.log")).unwrap() }
    }

    /// Scores `rows` tokens, `width` at a time, and dumps their logits.
    pub(super) fn try_score(&self, variables: &str, rows: usize, width: usize) -> Seen {
        let ids = Vec::from_iter((0..rows).map(|at| (3 + at * 37 % 251).to_string())).join(",");
        self.run(variables, &format!("logit-trace -m model --ids {ids} --width {width} --dump dump"))
    }

    /// One step of this many rows, which must succeed.
    #[track_caller]
    pub(super) fn step(&self, variables: &str, rows: usize) -> Seen {
        let seen = self.try_score(variables, rows, rows);
        assert_eq!(seen.run.code, Some(0), "{variables}: {}", seen.run.stderr);
        seen
    }

    #[track_caller]
    pub(super) fn logits(&self, variables: &str, rows: usize, width: usize) -> Vec<u8> {
        self.try_score(variables, rows, width).run.ok();
        self.place.read("dump")
    }
}

/// The check at first use would add its own launches to those that a test looks for.
pub(super) fn turn_check_off(cache: &Path) {
    fs::create_dir_all(cache.join("gpu-checks")).unwrap();
    fs::write(cache.join("gpu-checks/off"), "").unwrap();
}

impl Seen {
    /// The numbers of each call that starts with these words.
    pub(super) fn calls(&self, words: &str) -> Vec<Vec<usize>> {
        let mut calls = Vec::new();
        for rest in self.calls.lines().filter_map(|line| line.strip_prefix(words)) {
            // Otherwise `hipMalloc` would match `hipMallocManaged`.
            if rest.is_empty() || rest.starts_with(' ') {
                calls.push(rest.split_whitespace().filter_map(|word| word.parse().ok()).collect());
            }
        }
        calls
    }

    pub(super) fn called(&self, words: &str) -> bool {
        !self.calls(words).is_empty()
    }

    /// Which of these kernels ran.
    pub(super) fn among(&self, kernels: &str) -> String {
        let ran: Vec<_> =
            kernels.split(' ').filter(|kernel| self.called(&format!("launch {kernel}"))).collect();
        ran.join(" ")
    }

    pub(super) fn first_launch(&self, kernel: &str) -> LoggedLaunch {
        match self.calls(&format!("launch {kernel}")).first().map(Vec::as_slice) {
            Some(&[x, y, z, threads]) => LoggedLaunch { grid: [x, y, z], threads },
            _ => panic!("`{kernel}` was not launched: {:?}", self.run),
        }
    }

    /// The threads in a block of a kernel's first launch.
    pub(super) fn threads(&self, kernel: &str) -> usize {
        self.first_launch(kernel).threads
    }
}

pub(super) struct LoggedLaunch {
    pub(super) grid: [usize; 3],
    pub(super) threads: usize,
}
