//! The end-of-input signal: what the program wants committed once its input has closed.
//!
//! In timely a failing program closes its inputs just as a successful one does. So a closed input commits nothing
//! until the program has also asked for it, through the handle.

use differential_deltalake_engine::writer::Writer;

/// `through` is the frontier to commit up to. `None` commits everything and finishes the run.
#[derive(Clone, Copy)]
pub enum EndOfInputSignal {
    NotRequested,
    /// The writer has not been told yet.
    Requested {
        through: Option<i64>,
    },
    Delivered {
        through: Option<i64>,
    },
}

impl EndOfInputSignal {
    /// Records a request, unless an earlier one covers it. Returns whether it was recorded.
    pub fn request(&mut self, through: Option<i64>) -> bool {
        let goes_further = match *self {
            Self::NotRequested => true,
            Self::Requested { through: earlier } | Self::Delivered { through: earlier } => {
                earlier.is_some_and(|earlier| through.is_none_or(|through| earlier < through))
            }
        };
        if goes_further {
            *self = Self::Requested { through };
        }
        goes_further
    }

    /// Passes a waiting request to the writer. Call it only once the input has closed.
    pub fn deliver(&mut self, writer: &mut Writer) {
        if let Self::Requested { through } = *self {
            writer.signal_end_of_input(through);
            *self = Self::Delivered { through };
        }
    }
}
