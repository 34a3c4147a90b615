//! A plan as the Rust that makes it.

use std::fmt;

use super::builder::Plan;
use super::directive::{Directive, Parts, Style};
use crate::Placement;

pub(super) fn write_comments(f: &mut fmt::Formatter<'_>, comments: &[String]) -> fmt::Result {
    comments.iter().flat_map(|it| it.lines()).try_for_each(|line| writeln!(f, "// {line}"))
}

/// An expression with one entry on each line, after any comments on how it was found. It needs `Plan` and `Placement` in scope.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_comments(f, &self.comments)?;
        write!(f, "Plan::new({:?})", self.axis)?;
        for entry in self.directives.chunk_by(|_, next| matches!(next.style, Style::Stage(1..))) {
            let Directive { glob, style, heads, parts } = &entry[0];
            f.write_str("\n    .")?;
            match style {
                Style::Colwise => write!(f, "colwise({glob:?})"),
                Style::Rowwise => write!(f, "rowwise({glob:?})"),
                Style::Vocab => write!(f, "vocab({glob:?})"),
                Style::Place(Placement::Partial(op)) => {
                    write!(f, "place({glob:?}, Placement::Partial(Reduce::{op:?}))")
                }
                Style::Place(placement) => write!(f, "place({glob:?}, Placement::{placement:?})"),
                Style::FullyShard => write!(f, "fully_shard({glob:?})"),
                Style::Stage(_) => write!(f, "stages(&{:?})", Vec::from_iter(entry.iter().map(|it| &it.glob))),
            }?;
            if let Some(count) = heads {
                write!(f, ".heads({count})")?;
            }
            match parts {
                Some(Parts::Equal(count)) => write!(f, ".fused({count})")?,
                Some(Parts::Heads(counts)) => write!(f, ".fused_heads(&{counts:?})")?,
                None => {}
            }
        }
        for glob in &self.layers {
            write!(f, "\n    .layers({glob:?})")?;
        }
        for glob in &self.recomputed {
            write!(f, "\n    .recompute({glob:?})")?;
        }
        Ok(())
    }
}
