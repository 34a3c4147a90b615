//! What users do in a training loop besides forward, backward and the update.
//!
//! To add a habit, add an entry to the list of its theme:
//!
//! ```ignore
//! habit("halved_loss", |_| at(Loss, |run| run.loss = &run.loss / 2)).needs(|program| program.model.has_tokens())
//! ```
//!
//! The outer closure runs once, after the model is built and before any plan, and may set up state for the inner one.
//! Both also run on one device, where `run.mesh` is `None`. Whatever they pass to `run.keep` is compared. A habit that may end
//! in an error needs a line in [`outcomes`].

mod common;
mod local_shards;
mod micro_batches;
mod mistakes;
mod model_code;
mod random;
mod rank_differences;

use super::outcomes::{self, Outcome};
use super::program::Program;
use super::training::{Moment, Run};

/// Called at every moment of the loop.
pub type Hook = Box<dyn FnMut(&mut Run, Moment)>;

#[derive(Clone)]
pub struct Habit {
    pub name: String,
    pub begin: fn(&mut Run) -> Hook,
    needs: Vec<fn(&Program) -> bool>,
    /// Whether it draws random DTensors.
    pub draws: bool,
    /// Whether it is part of the step that `Plan::auto` traces.
    pub is_traced: bool,
}

fn habit(name: &str, begin: fn(&mut Run) -> Hook) -> Habit {
    Habit { name: name.into(), begin, needs: vec![], draws: false, is_traced: false }
}

fn at(wanted: Moment, mut act: impl FnMut(&mut Run) + 'static) -> Hook {
    Box::new(move |run, moment| {
        if moment == wanted {
            act(run);
        }
    })
}

/// For a habit that only sets something up.
fn never() -> Hook {
    Box::new(|_, _| {})
}

impl Habit {
    fn needs(mut self, condition: fn(&Program) -> bool) -> Self {
        self.needs.push(condition);
        self
    }

    /// The habit in a plain loop, and under another name in the closure of a pipeline.
    fn with_and_without_pipeline(self) -> [Self; 2] {
        let pipelined = Self { name: format!("{}_in_pipeline", self.name), ..self.clone() };
        [
            self.needs(|it| !it.parallelism.pipeline),
            pipelined.needs(|it| it.parallelism.uses("pipeline") && it.rows.len() > 1),
        ]
    }

    pub fn suits(&self, program: &Program) -> bool {
        self.needs.iter().all(|condition| condition(program))
    }

    pub fn outcome(&self) -> Outcome {
        outcomes::of(&self.name)
    }
}

/// The habits that both `HABITS` and `is_wanted` allow.
pub fn chosen(is_wanted: impl Fn(&Habit) -> bool) -> Vec<Habit> {
    let themes = [
        common::all,
        local_shards::all,
        micro_batches::all,
        mistakes::all,
        model_code::all,
        random::all,
        rank_differences::all,
    ];
    let mut all = themes.map(|theme| theme()).concat();
    let list = std::env::var("HABITS").unwrap_or_default();
    let (barred, named): (Vec<_>, Vec<_>) = list.split_terminator(',').partition(|name| name.starts_with('-'));
    let barred = Vec::from_iter(barred.iter().map(|name| &name[1..]));
    for name in named.iter().chain(&barred) {
        assert!(all.iter().any(|it| it.name == *name), "HABITS names {name}, which is no habit");
    }
    all.retain(|it| is_wanted(it) && !barred.contains(&&*it.name) && (named.is_empty() || named.contains(&&*it.name)));
    all
}
