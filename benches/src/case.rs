//! One workload on one side.

use clap::ValueEnum;

use crate::meter::Meter;
use crate::options::Measure;

/// Who does the work. The peers come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Side {
    /// Intel's UMF.
    Intel,
    /// The driver, with no pool.
    Driver,
    /// usmpool through its Rust API.
    Rust,
    /// usmpool through its libumf.so.1.
    DropIn,
    /// usmpool through its own C library.
    C,
}

impl Side {
    pub fn is_peer(self) -> bool {
        self < Self::Rust
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Intel => "UMF",
            Self::Driver => "driver",
            Self::Rust => "Rust",
            Self::DropIn => "libumf",
            Self::C => "C",
        }
    }
}

/// The cases of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: &'static str,
    pub title: &'static str,
    /// What it measures whatever the command line says.
    pub measure: Option<Measure>,
    pub summary: Summary,
}

/// The last line of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Summary {
    None,
    /// The geometric mean of each side's ratios.
    Mean,
    /// Each side's last figure over its first.
    Growth,
}

impl Group {
    pub const fn new(name: &'static str, title: &'static str, summary: Summary) -> Self {
        Self {
            name,
            title,
            measure: None,
            summary,
        }
    }
}

pub struct Case {
    pub group: Group,
    pub name: String,
    pub side: Side,
    /// Sets up, does the work inside [`Meter::time`], and cleans up.
    pub run: Box<dyn Fn(&Meter)>,
}

impl Case {
    pub fn id(&self) -> String {
        format!("{}/{}", self.group.name, self.name)
    }
}
