//! The crate's one error type.

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) type Blame = (Option<usize>, String);

/// Why a call failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong, whatever the layouts are.
    #[error("{op}: {problem}")]
    Invalid {
        /// The op or function that was called.
        op: String,
        /// What is wrong with its arguments.
        problem: String,
    },
    /// An op cannot run on these layouts, or a scope forbids it to.
    #[error("{op}: {reason}.\n{remedy}.")]
    Refused {
        /// The op that was called.
        op: String,
        /// The operands' layouts and what stands in the way.
        reason: String,
        /// What to call instead.
        remedy: String,
    },
    /// A rank failed, stalled or entered another collective than its peers.
    #[error("rank {rank} {cause}")]
    Rank {
        /// The rank to blame.
        rank: usize,
        /// What it did, worded to follow its number.
        cause: String,
    },
    /// The job could not start, or its network failed.
    #[error("{0}")]
    Job(String),
    /// A file is missing, damaged or does not fit the variables.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: std::path::PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// libtorch refused a call.
    #[error(transparent)]
    Torch(#[from] tch::TchError),
}

/// The message, since that is what a reader needs from `unwrap` or from a `main` that returns the error.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn invalid(op: &str, problem: impl std::fmt::Display) -> Self {
        Self::Invalid { op: op.into(), problem: problem.to_string() }
    }

    pub(crate) fn refused(op: &str, reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Refused { op: op.into(), reason: reason.into(), remedy: remedy.into() }
    }

    pub(crate) fn did_not_start(rank: usize, why: impl std::fmt::Display) -> Self {
        Self::Rank { rank, cause: format!("did not start: {why}") }
    }

    pub(crate) fn did_not_join(rank: usize, limit: std::time::Duration, hint: Option<String>) -> Self {
        let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
        Self::Rank { rank, cause: format!("did not join the job within {limit:?}{hint}") }
    }

    /// The message without the stack that libtorch appends.
    pub(crate) fn first_line(&self) -> String {
        self.to_string().lines().next().unwrap_or_default().to_owned()
    }

    /// The form in which a job's failure passes between processes: the rank to blame, if any, and the cause.
    pub(crate) fn blame(&self) -> Blame {
        match self {
            Self::Rank { rank, cause } => (Some(*rank), cause.clone()),
            other => (None, other.to_string()),
        }
    }

    pub(crate) fn from_blame(blame: Blame) -> Self {
        match blame {
            (Some(rank), cause) => Self::Rank { rank, cause },
            (None, cause) => Self::Job(cause),
        }
    }
}

/// Drops the dozens of stack frames that libtorch appends to its messages. A failed allocation has no line before them. In a
/// panic from `unwrap` the message has been through `Debug`, so its line breaks are escaped.
pub(crate) fn without_cpp_stack(text: &str) -> &str {
    let starts = ["\nException raised from ", "\\nException raised from ", "\nframe #0: ", "\\nframe #0: "];
    &text[..starts.into_iter().filter_map(|start| text.find(start)).min().unwrap_or(text.len())]
}
