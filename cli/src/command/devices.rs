//! `usmpool devices`.

use std::io::Write;

use serde_json::json;
use usmpool::ctl::Bytes;
use usmpool::discovery::{self, DriverReport};
use usmpool_cli::printable;

use super::{Outcome, write_json};

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn run(&self, out: &mut dyn Write) -> Outcome {
        let (drivers, best) = (discovery::drivers(), discovery::best_name());
        if self.json {
            let describe = |DriverReport {
                                driver, devices, ..
                            }: &DriverReport| match devices {
                Ok(devices) => json!({"driver": driver, "devices": devices}),
                Err(error) => json!({"driver": driver, "devices": [], "error": error.to_string()}),
            };
            let drivers: Vec<_> = drivers.iter().map(describe).collect();
            return write_json(out, &json!({"drivers": drivers, "default": best}));
        }
        for DriverReport {
            driver, devices, ..
        } in drivers
        {
            match devices {
                Err(error) => writeln!(
                    out,
                    "{driver}: not loaded: {}",
                    printable(&error.to_string())
                )?,
                Ok(devices) if devices.is_empty() => {
                    writeln!(out, "{driver}: loaded, but it has no device")?
                }
                Ok(devices) => {
                    writeln!(out, "{driver}:")?;
                    for device in devices {
                        let (name, driver) = (printable(&device.name), printable(&device.driver));
                        writeln!(out, "  {name}, {} ({driver})", Bytes(device.memory))?;
                        writeln!(out, "    providers: {}", device.providers.join(", "))?;
                    }
                }
            }
        }
        Ok(writeln!(out, "\nThe default provider is {best}.")?)
    }
}
