//! The options that take one of a few named values.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, bail, error};

/// How updates change the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WriteMode {
    /// The table is the collection, as a multiset. Retracting an absent row is an error.
    #[default]
    Mirror,
    /// Updates are commands on the merge keys: an insert replaces the key's row, a lone retraction deletes it.
    Upsert,
    /// Inserts only. A net retraction is an error.
    Append,
    /// The stream's first commit replaces the table's rows. After that, as `Mirror`.
    Overwrite,
    /// Appends every consolidated update, with `_epoch` and `_diff` columns.
    Changelog,
    /// Updates are commands as in `Upsert`, and the table keeps every version of a key, with `valid_from` and `valid_to`.
    History,
}

impl WriteMode {
    /// Whether the sink deletes rows, and so keeps an index of where they are.
    #[doc(hidden)]
    pub fn deletes(self) -> bool {
        !matches!(self, Self::Append | Self::Changelog)
    }

    /// Whether updates are commands on the merge keys.
    #[doc(hidden)]
    pub fn takes_commands(self) -> bool {
        matches!(self, Self::Upsert | Self::History)
    }

    /// Whether the table's rows are a view that the program computes.
    #[doc(hidden)]
    pub fn mirrors(self) -> bool {
        matches!(self, Self::Mirror | Self::Overwrite)
    }
}

/// What a restarted program feeds the sink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restart {
    /// Only what follows the stored frontier. An earlier update is an error. Any stored state is restored, and the view
    /// that it gives must equal the table.
    Resume,
    /// The same history again, with the same epochs. Updates before the stored frontier are dropped and counted.
    Replay,
    /// Its whole current input, at or before the resume epoch. The sink commits the view minus the table.
    Reconcile,
    /// As `Resume`, for a dataflow with stored state. If the restored view differs from the table, the sink commits that
    /// difference.
    Repair,
}

impl Restart {
    /// Whether the inputs go on from their stored offsets.
    #[doc(hidden)]
    pub fn resumes(self) -> bool {
        matches!(self, Self::Resume | Self::Repair)
    }
}

/// How a stream goes on after another program has restored or replaced its table, and so undone some of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AfterRestore {
    /// Its offsets, loaded files and tombstones go back with the rows, so that the undone input is taken again.
    Reload,
    /// They stay, so that the undone input is left out.
    Skip,
}

/// When the sink commits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// Whenever the frontier moves, covering every epoch that closed meanwhile.
    #[default]
    Progress,
    /// One version for each epoch that changes something.
    Epoch,
    /// At most this often, and at `finish`.
    Every(Duration),
}

/// The codec of the Parquet files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// No compression.
    Uncompressed,
    /// Fast, and read by everything.
    #[default]
    Snappy,
    /// Slow and small.
    Gzip,
    /// Fast; Parquet's `LZ4_RAW`.
    Lz4,
    /// Smaller than Snappy, and somewhat slower.
    Zstd,
}

impl Compression {
    #[doc(hidden)]
    pub fn codec(self) -> parquet::basic::Compression {
        use parquet::basic::{Compression as Codec, GzipLevel, ZstdLevel};
        match self {
            Self::Uncompressed => Codec::UNCOMPRESSED,
            Self::Snappy => Codec::SNAPPY,
            Self::Gzip => Codec::GZIP(GzipLevel::default()),
            Self::Lz4 => Codec::LZ4_RAW,
            Self::Zstd => Codec::ZSTD(ZstdLevel::default()),
        }
    }
}

/// Implements `Display` and `FromStr` from one list of names and aliases. A value prints as its first name.
macro_rules! named_values {
    ($type:ty, $property:literal, $($value:ident = $name:literal $(| $alias:literal)*),+) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$value => $name),+ })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.trim().to_lowercase().as_str() {
                    $($name $(| $alias)* => Ok(Self::$value),)+
                    _ => bail!(Options, "`{}` cannot be {text:?}; use one of {}", $property, [$($name),+].join(", ")),
                }
            }
        }
    };
}

named_values!(
    WriteMode,
    "write_mode",
    Mirror = "mirror",
    Upsert = "upsert",
    Append = "append",
    Overwrite = "overwrite",
    Changelog = "changelog",
    History = "history"
);
named_values!(AfterRestore, "after_restore", Reload = "reload", Skip = "skip");
named_values!(Restart, "on_restart", Resume = "resume", Replay = "replay", Reconcile = "reconcile", Repair = "repair");
named_values!(
    Compression,
    "compression",
    Uncompressed = "uncompressed" | "none",
    Snappy = "snappy",
    Gzip = "gzip",
    Lz4 = "lz4" | "lz4_raw",
    Zstd = "zstd"
);

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Progress => f.write_str("progress"),
            Self::Epoch => f.write_str("epoch"),
            Self::Every(period) => humantime::format_duration(*period).fmt(f),
        }
    }
}

impl FromStr for Trigger {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "progress" => Ok(Self::Progress),
            "epoch" => Ok(Self::Epoch),
            _ => humantime::parse_duration(text.trim()).map(Self::Every).map_err(|_| {
                error!(Options, "`trigger` cannot be {text:?}; use progress, epoch or a duration such as 10s")
            }),
        }
    }
}
