//! Runs a step's launches: one by one the first time a shape appears, as a graph after that, and between
//! timers while profiling.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use celer_core::KernelTime;

use crate::tables::{TableBuffer, Tables};
use crate::{Driver, Handle, Launch, StepShape, Stream};

/// Shapes that are remembered. A server meets many once, and a few again and again.
const MAX_SHAPES: usize = 192;
/// A longer step hides its launches behind its own work, and making its graph would cost more than it saves.
const MAX_GRAPH_ROWS: usize = 128;

struct Recording {
    launches: Vec<(Handle, Launch)>,
    tables: Option<TableBuffer>,
    graph: Option<Handle>,
    last_used: u64,
}

pub(crate) struct Recordings {
    /// A profiled step's launches are not merged, so they are remembered apart.
    by_shape: HashMap<(StepShape, bool), Recording>,
    tables: Tables,
    steps: u64,
    /// Totals by kernel, while profiling.
    profile: Option<BTreeMap<String, KernelTime>>,
    timers: Vec<Handle>,
}

impl Recordings {
    pub(crate) fn new(driver: Arc<dyn Driver>) -> Self {
        Self {
            by_shape: HashMap::new(),
            tables: Tables::new(driver),
            steps: 0,
            profile: None,
            timers: Vec::new(),
        }
    }

    /// Queues a step. `describe` gives its launches if they aren't remembered, and is told whether to profile.
    pub(crate) fn run(
        &mut self,
        stream: &mut dyn Stream,
        shape: StepShape,
        describe: impl FnOnce(bool) -> Result<Vec<(Handle, Launch)>>,
    ) -> Result<()> {
        self.steps += 1;
        let key = (shape, self.profile.is_some());
        let (mut recording, seen) = match self.by_shape.remove(&key) {
            Some(recording) => (recording, true),
            None => {
                let mut launches = describe(key.1)?;
                let tables = self.tables.upload(stream, &mut launches)?;
                (Recording { launches, tables, graph: None, last_used: 0 }, false)
            }
        };
        recording.last_used = self.steps;
        self.make_room(stream);
        let recording = self.by_shape.entry(key).or_insert(recording);

        if let Some(totals) = &mut self.profile {
            return time_each(stream, &recording.launches, &mut self.timers, totals);
        }
        if seen && shape.rows <= MAX_GRAPH_ROWS && recording.graph.is_none() {
            recording.graph = Some(stream.record(&recording.launches)?);
        }
        match recording.graph {
            Some(graph) => stream.replay(graph),
            None => {
                recording.launches.iter().try_for_each(|(function, launch)| stream.launch(*function, launch))
            }
        }
    }

    /// Queues launches that are too few to be worth a recording.
    pub(crate) fn run_unrecorded(
        &mut self,
        stream: &mut dyn Stream,
        launches: &[(Handle, Launch)],
    ) -> Result<()> {
        match &mut self.profile {
            Some(totals) => time_each(stream, launches, &mut self.timers, totals),
            None => launches.iter().try_for_each(|(function, launch)| stream.launch(*function, launch)),
        }
    }

    fn make_room(&mut self, stream: &mut dyn Stream) {
        if self.by_shape.len() < MAX_SHAPES {
            return;
        }
        let oldest =
            self.by_shape.iter().min_by_key(|(_, recording)| recording.last_used).map(|(&shape, _)| shape);
        let Some(forgotten) = oldest.and_then(|shape| self.by_shape.remove(&shape)) else { return };
        if let Some(graph) = forgotten.graph {
            stream.forget_graph(graph);
        }
        if let Some(tables) = forgotten.tables {
            self.tables.give_back(tables);
        }
    }

    pub(crate) fn device_bytes(&self) -> u64 {
        self.tables.device_bytes()
    }

    pub(crate) fn start_profile(&mut self) {
        self.profile = Some(BTreeMap::new());
    }

    pub(crate) fn finish_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take().unwrap_or_default().into_values().collect()
    }
}

fn time_each(
    stream: &mut dyn Stream,
    launches: &[(Handle, Launch)],
    timers: &mut Vec<Handle>,
    totals: &mut BTreeMap<String, KernelTime>,
) -> Result<()> {
    while timers.len() <= launches.len() {
        timers.push(stream.new_event(true)?);
    }
    stream.mark(timers[0])?;
    for ((function, launch), &timer) in launches.iter().zip(&timers[1..]) {
        stream.launch(*function, launch)?;
        stream.mark(timer)?;
    }
    stream.finish()?;
    for ((_, launch), pair) in launches.iter().zip(timers.windows(2)) {
        let name = launch.label.clone().unwrap_or_else(|| launch.kernel.entry.into());
        let total =
            totals.entry(name.clone()).or_insert(KernelTime { name, launches: 0, time: Default::default() });
        total.launches += 1;
        total.time += stream.between(pair[0], pair[1])?;
    }
    Ok(())
}
