//! The driver that declares, binds and deletes queues in bulk.

use amq_protocol::types::FieldTable;
use anyhow::Result;

use super::ScenarioRun;
use crate::meter::Measurement;
use crate::topology::{PIPELINE_DEPTH, Topology};

/// Times declaring, binding and deleting separately, since any of them may scale worse than
/// linearly.
pub fn run(run: &mut ScenarioRun, count: u64, durable: bool) -> Result<Vec<Measurement>> {
    let exchange = run.topology.build_name("topic");
    run.topology.declare_exchange(&exchange, "topic", durable, Default::default())?;
    let queues: Vec<String> = (0..count).map(|index| run.topology.build_name(index)).collect();

    let declare = measure_phase(run, "declare", &queues, |topology, queues| {
        topology.declare_queues(queues, durable, &FieldTable::default())
    })?;
    let bind = measure_phase(run, "bind", &queues, |topology, queues| {
        let binding = |queue| (queue, format!("{queue}.*"), FieldTable::default());
        topology.bind(&exchange, queues.iter().map(binding))
    })?;
    let delete = measure_phase(run, "delete", &queues, |topology, queues| {
        topology.delete_queues(queues.len())
    })?;
    Ok(vec![declare.with_memory_each(), bind.with_memory_each(), delete])
}

fn measure_phase(
    run: &mut ScenarioRun,
    name: &'static str,
    queues: &[String],
    step: impl Fn(&mut Topology, &[String]) -> Result<()>,
) -> Result<Measurement> {
    let count = queues.len() as u64;
    let meter = run.start_phase(name, count)?;
    for queues in queues.chunks(PIPELINE_DEPTH) {
        step(&mut run.topology, queues)?;
        run.progress.advance(queues.len() as u64)?;
    }
    meter.stop(count)
}
