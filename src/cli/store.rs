//! `trivium store`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use trivium_broker::store::disk::LocalDisk;
use trivium_broker::{Broker, CheckReport, Settings};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Read the whole data directory, and report any corruption
    Check {
        /// The data directory [default: the one that `serve` would use]
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
        /// The configuration file that names the data directory
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Keep all readable data, and quarantine corrupt files
        #[arg(long)]
        repair: bool,
    },
}

pub fn run(Command::Check { data_dir, config, repair }: Command) -> Result<()> {
    let data_dir = super::resolve_data_dir(data_dir.as_deref(), config.as_deref())?;
    ensure!(data_dir.is_dir(), "there is no data directory at {}", data_dir.display());
    let disk = Arc::new(LocalDisk::open(&data_dir)?);
    let report = Broker::check(disk.clone(), Settings::default())?;
    print_report(&report);
    if report.corruptions.is_empty() {
        println!("no damage found");
    } else if repair {
        Broker::repair(disk, Settings::default())?;
        println!("repaired; each damaged file is kept under a name that ends in .damaged");
    } else {
        bail!("the data directory is damaged; --repair keeps all readable data");
    }
    Ok(())
}

fn print_report(report: &CheckReport) {
    report.corruptions.iter().for_each(|corruption| println!("{corruption}"));
    for loss in &report.losses {
        println!("lost from queue {:?}: {} messages", loss.queue, loss.messages);
    }
    if report.lost_records > 0 {
        println!(
            "lost: {} other ranges of records, which may have contained declarations, \
                 deletions, acknowledgements, or the queue positions of messages",
            report.lost_records
        );
    }
    for queue in &report.recreated_queues {
        println!("queue {queue:?} was recreated, because its declaration is lost");
    }
    println!("readable: {} messages in {} durable queues", report.messages, report.queues);
}
