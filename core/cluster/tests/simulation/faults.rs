//! One simulation: a cluster forms, has faults injected under load, is repaired, and must deliver
//! every confirmed message.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use trivium_broker::DEFAULT_VHOST;
use trivium_broker::admin::{NodeAction, NodeRole};
use trivium_broker::store::disk::SimulatedDisk;
use turmoil::Sim;

use crate::devices::Devices;
use crate::history::{HistoryChecker, Stage};
use crate::host::{DiskState, Machine, run_node};

const TICK: Duration = Duration::from_millis(5);
const FAULTS: usize = 10;

/// After one fault, the other nodes confirm again within this time, plus the delay of
/// `LIVENESS_HOP_COUNT` messages.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(3);
const LIVENESS_HOP_COUNT: u32 = 10;

/// A real node's broker time ignores steps of the wall clock. This is what a suspended machine can cause.
const CLOCK_STEP_MS_MAX: i64 = 20_000;

const FAULTY_DISK_STATES: [DiskState; 3] = [DiskState::Slow, DiskState::Hung, DiskState::Full];

/// The first three are there from the start. The fourth may join, and the fifth is a gateway.
const MACHINES: usize = 5;

struct Simulation {
    sim: Sim<'static>,
    rng: Rng,
    machines: Vec<Rc<Machine>>,
    /// For each machine that has been added, whether it is powered on.
    is_on: Vec<bool>,
    history: Rc<HistoryChecker>,
    /// A cluster survives the loss of one disk, but not of two.
    has_lost_disk: bool,
    latency_max: Duration,
}

/// Returns how many messages were confirmed.
pub fn run_simulation(seed: u64, ignores_syncs: bool) -> Result<u64, String> {
    let mut simulation = Simulation::new(seed);
    (0..3).for_each(|_| simulation.add_machine());
    simulation.wait_until("the cluster forms", Simulation::is_converged)?;
    if ignores_syncs {
        simulation.machines.iter().for_each(|machine| machine.disk.borrow().ignore_syncs());
        simulation.advance(1000)?;
        (0..3).for_each(|machine| simulation.crash(machine));
    }
    simulation.check_liveness()?;
    for _ in 0..FAULTS {
        simulation.inject_fault();
        let pause_ms = [100, 500, 1500, 3000, 7000][simulation.rng.usize(..5)];
        let pause_ms = simulation.rng.u64(..pause_ms);
        simulation.advance(pause_ms)?;
    }
    simulation.repair_all()?;
    let confirmed = simulation.history.confirmed.get();
    simulation.wait_until("confirms flow again", |simulation| {
        simulation.history.confirmed.get() > confirmed + 100
    })?;
    simulation.history.stage.set(Stage::Draining);
    simulation.wait_until("all is delivered", |simulation| {
        simulation.history.list_missing().is_empty()
            && simulation.machines[0].devices.have_received_all()
            && simulation.is_empty()
    })?;
    simulation.history.check_order();
    Ok(simulation.history.confirmed.get())
}

impl Simulation {
    fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        let (mut rng, history) = (Rng::with_seed(!seed), Rc::<HistoryChecker>::default());
        let latency_max = Duration::from_millis([5, 20, 80][rng.usize(..3)]);
        let sim = turmoil::Builder::new()
            .rng_seed(seed)
            .tick_duration(TICK)
            .simulation_duration(Duration::MAX)
            .max_message_latency(latency_max)
            .tcp_capacity(1 << 16)
            .build();
        let devices = Devices::new();
        let machine = |index| Machine {
            name: format!("n{index}"),
            is_gateway: index == MACHINES - 1,
            disk: SimulatedDisk::new(rng.u64(..)).into(),
            disk_state: DiskState::Healthy.into(),
            confirmed_until: Default::default(),
            contact: (index > 0).then(|| "n0".to_owned()).into(),
            broker: None.into(),
            admin_actions: Vec::new().into(),
            is_stop_requested: false.into(),
            has_ended: Default::default(),
            history: history.clone(),
            devices: devices.clone(),
            clock_step_ms: 0.into(),
        };
        let machines = Vec::from_iter((0..MACHINES).map(machine).map(Rc::new));
        machines.iter().for_each(|machine| _ = sim.lookup(&*machine.name));
        Self { sim, rng, machines, is_on: Vec::new(), history, has_lost_disk: false, latency_max }
    }

    /// Gives one of three nodes a fault, and checks that the clients of the others get confirms again.
    fn check_liveness(&mut self) -> Result<(), String> {
        self.repair_all()?;
        let start = self.sim.elapsed();
        self.wait_until("confirms on every node", |simulation| {
            simulation.machines[..3].iter().all(|machine| machine.confirmed_until.get() > start)
        })?;
        let first_index = self.rng.usize(..3);
        let [faulty, peer, other] =
            [0, 1, 2].map(|offset| self.machines[(first_index + offset) % 3].clone());
        let fault = self.rng.usize(..7);
        match fault {
            0 => self.crash(first_index),
            1 => self.sim.partition(&*faulty.name, &*peer.name),
            2 => self.sim.partition_oneway(&*faulty.name, &*peer.name),
            3 => [&peer, &other]
                .iter()
                .for_each(|to| self.sim.partition_oneway(&*faulty.name, &*to.name)),
            _ => faulty.set_disk_state(FAULTY_DISK_STATES[fault - 4]),
        }
        let timeout = LIVENESS_TIMEOUT + self.latency_max * LIVENESS_HOP_COUNT;
        // Some faults stall a node only after it has worked for a while.
        for _ in 0..2 * timeout.as_millis() / 100 {
            self.advance(100)?;
            let is_stalled = |machine: &&Rc<Machine>| {
                self.sim.elapsed() > machine.confirmed_until.get() + timeout
            };
            if let Some(machine) = [&peer, &other].into_iter().find(is_stalled) {
                return Err(format!(
                    "{} confirms nothing for {timeout:?} after fault {fault} of {}",
                    machine.name, faulty.name
                ));
            }
        }
        self.repair_all()
    }

    fn repair_all(&mut self) -> Result<(), String> {
        self.repair_network();
        self.repair_disks();
        self.machines.iter().for_each(|machine| machine.clock_step_ms.set(0));
        (0..self.is_on.len()).for_each(|machine| self.power_on(machine));
        self.wait_until("the cluster converges", Self::is_converged)
    }

    fn repair_disks(&self) {
        self.machines.iter().for_each(|machine| machine.set_disk_state(DiskState::Healthy));
    }

    fn inject_fault(&mut self) {
        let count = self.is_on.len();
        let (index, peer_index) = (self.rng.usize(..count), self.rng.usize(..count));
        let (machine, peer) = (self.machines[index].clone(), self.machines[peer_index].clone());
        let (name, others) = (
            &*machine.name,
            (0..count).filter(|&other| other != index).map(|other| format!("n{other}")),
        );
        match self.rng.u32(..22) {
            0 | 1 => self.crash(index),
            2 if machine.broker.borrow().is_some() => {
                machine.disk.borrow().cut_power_after(self.rng.u32(..40))
            }
            3 => machine.is_stop_requested.set(true),
            4 => others.for_each(|other| self.sim.partition(name, other)),
            5 if index != peer_index => self.sim.partition_oneway(name, &*peer.name),
            6 => others.for_each(|other| self.sim.hold(name, other)),
            7 | 8 if count < MACHINES => self.add_machine(),
            9 | 14 if count > 3 => {
                let action = [NodeAction::Drain, NodeAction::Revive][self.rng.usize(..2)];
                peer.admin_actions.borrow_mut().push(("n1".into(), action));
            }
            10 if !self.has_lost_disk && index != peer_index && self.is_converged() => {
                self.replace_disk(index, peer_index)
            }
            11 if self.rng.u32(..4) == 0 => (0..count).for_each(|machine| self.crash(machine)),
            12 | 13 => self.repair_network(),
            16 if index != peer_index => self.sim.partition(name, &*peer.name),
            17 | 18 if machine.broker.borrow().is_some() => {
                machine.set_disk_state(FAULTY_DISK_STATES[self.rng.usize(..3)])
            }
            19 => self.repair_disks(),
            20 | 21 => {
                machine.clock_step_ms.set(self.rng.i64(-CLOCK_STEP_MS_MAX..=CLOCK_STEP_MS_MAX))
            }
            _ => (0..count).for_each(|machine| self.power_on(machine)),
        }
    }

    fn add_machine(&mut self) {
        let machine = self.machines[self.is_on.len()].clone();
        self.sim.host(machine.name.clone(), move || run_node(machine.clone()));
        self.is_on.push(true);
    }

    fn crash(&mut self, index: usize) {
        // Destructors that run during the crash must not reach the disk.
        self.machines[index].disk.borrow().cut_power_after(0);
        self.sim.crash(&*self.machines[index].name);
        self.machines[index].broker.take();
        self.machines[index].set_disk_state(DiskState::Healthy);
        self.is_on[index] = false;
    }

    fn power_on(&mut self, index: usize) {
        if !std::mem::replace(&mut self.is_on[index], true) {
            self.machines[index].has_ended.store(false, Relaxed);
            self.sim.bounce(&*self.machines[index].name);
        }
    }

    /// Gives a machine an empty disk, with which it joins under its old name.
    fn replace_disk(&mut self, index: usize, contact: usize) {
        self.crash(index);
        self.machines[index].disk.replace(SimulatedDisk::new(self.rng.u64(..)));
        self.machines[index].contact.replace(Some(self.machines[contact].name.clone()));
        self.has_lost_disk = true;
        self.power_on(index);
    }

    fn repair_network(&mut self) {
        let names =
            Vec::from_iter(self.machines[..self.is_on.len()].iter().map(|machine| &*machine.name));
        for (index, &a) in names.iter().enumerate() {
            for &b in &names[..index] {
                self.sim.release(a, b);
                self.sim.repair(a, b);
            }
        }
    }

    fn advance(&mut self, ms: u64) -> Result<(), String> {
        for _ in 0..=ms / TICK.as_millis() as u64 {
            self.sim.step().map_err(|error| error.to_string())?;
            for index in 0..self.is_on.len() {
                if self.is_on[index] && self.machines[index].has_ended.load(Relaxed) {
                    self.crash(index);
                }
            }
        }
        Ok(())
    }

    /// Advances the simulation until `predicate` holds, restarting machines that stop.
    fn wait_until(
        &mut self,
        description: &str,
        predicate: impl Fn(&Self) -> bool,
    ) -> Result<(), String> {
        for _ in 0..600 {
            if predicate(self) {
                return Ok(());
            }
            self.advance(100)?;
            (0..self.is_on.len()).for_each(|machine| self.power_on(machine));
        }
        let unconverged =
            self.machines.iter().filter_map(|machine| machine.get_status()).map(|mut status| {
                status.groups.retain(|group| group.is_moving || group.leader.is_none());
                status
            });
        let (missing, unconverged) = (self.history.list_missing(), Vec::from_iter(unconverged));
        Err(format!(
            "timed out waiting until {description}; missing {missing:?} of {:?} in \
                 {unconverged:?}",
            self.list_remaining()
        ))
    }

    fn is_converged(&self) -> bool {
        let count = self.is_on.len();
        self.machines[..count].iter().all(|machine| {
            machine.get_status().is_some_and(|status| {
                status.has_majority
                    && status.nodes.len() == count
                    && status
                        .nodes
                        .iter()
                        .all(|node| node.is_running && node.role != NodeRole::Leaving)
                    && status.groups.iter().all(|group| group.leader.is_some() && !group.is_moving)
            })
        })
    }

    /// Whether every replica of every queue is empty, as its leader's is.
    fn is_empty(&self) -> bool {
        self.list_remaining().is_empty()
    }

    fn list_remaining(&self) -> Vec<(String, String, u64)> {
        let mut remaining = Vec::new();
        for machine in &self.machines {
            let Some(broker) = &*machine.broker.borrow() else { continue };
            for queue in broker.admin().queues(None).unwrap() {
                remaining.push((
                    machine.name.clone(),
                    queue.name().into(),
                    queue.figures().messages(),
                ));
            }
            let delayed_count = broker
                .admin()
                .exchange(DEFAULT_VHOST, "")
                .map_or(0, |exchange| exchange.status().held);
            remaining.push((machine.name.clone(), "delayed messages".into(), delayed_count));
        }
        remaining.retain(|(.., messages)| *messages > 0);
        remaining
    }
}
