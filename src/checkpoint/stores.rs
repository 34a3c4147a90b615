//! The stores of a save or a load, and the variables that are chosen from them.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::Path;

use tch::nn::VarStore;

use super::error::problem;
use super::ranks::Ranks;
use crate::Result;
use crate::optim::Optimizer;
use crate::variable::Variable;

type IsChosen<'a> = dyn Fn(&str) -> bool + 'a;

/// Chooses variables by name. `None` chooses all.
#[derive(Default)]
pub(super) struct Subset<'a>(pub Option<Box<IsChosen<'a>>>);

impl Subset<'_> {
    pub fn contains(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|is_chosen| is_chosen(name))
    }

    /// Fails if a subset chooses nothing of a store. That is a mistake, by which a save would lose the store or a load
    /// would skip it.
    pub fn expect_some(&self, chosen: usize, store: &str, folder: &Path) -> Result<()> {
        if self.0.is_none() || chosen > 0 {
            return Ok(());
        }
        let of_store = if store.is_empty() { String::new() } else { format!(" of the store {store:?}") };
        Err(problem(folder, format!("the function that was given to `only` chooses no variable{of_store}")))
    }
}

/// `O` is a reference to an optimizer: shared in a save, and exclusive in a load.
pub(super) struct Store<'a, O> {
    pub name: &'a str,
    pub vs: &'a VarStore,
    pub optimizer: Option<O>,
}

impl<O> Store<'_, O> {
    /// What a checkpoint calls this store's variable: `critic/up.weight`, or `up.weight` if the store has no name.
    fn qualified(&self, variable: &str) -> String {
        if self.name.is_empty() { variable.into() } else { format!("{}/{variable}", self.name) }
    }
}

/// The chosen variables of all stores.
pub(super) struct Chosen {
    pub ranks: Ranks,
    /// The variables, under their names in the checkpoint.
    pub variables: Vec<Variable>,
    /// For each variable, the index of its store and the name by which that store's optimizer knows it.
    pub origins: Vec<(usize, String)>,
}

impl Chosen {
    pub fn of<O: Deref<Target: Optimizer>>(stores: &[Store<O>], subset: &Subset, folder: &Path) -> Result<Self> {
        let mut chosen = Self { ranks: Ranks(None), variables: Vec::new(), origins: Vec::new() };
        for (number, store) in stores.iter().enumerate() {
            for variable in Variable::all(&store.vs.variables_) {
                // A variable that is left out still shows which job this is.
                chosen.ranks.0 = chosen.ranks.0.or_else(|| variable.world());
                let names = Vec::from_iter(variable.names.iter().map(|name| store.qualified(name)));
                if names.iter().any(|name| subset.contains(name)) {
                    chosen.origins.push((number, variable.name().into()));
                    chosen.variables.push(Variable { names, ..variable });
                }
            }
        }
        let checked = chosen.check(stores, subset, folder);
        chosen.ranks.agree(folder, checked).map(|()| chosen)
    }

    fn check<O: Deref<Target: Optimizer>>(&self, stores: &[Store<O>], subset: &Subset, folder: &Path) -> Result<()> {
        for (number, store) in stores.iter().enumerate() {
            let chosen = self.origins.iter().filter(|(origin, _)| *origin == number);
            subset.expect_some(chosen.count(), store.name, folder)?;
        }
        // Another store's optimizer would hold the state of different variables under the same names.
        if stores.iter().any(|store| store.optimizer.as_ref().is_some_and(|it| !it.state().is_of(store.vs))) {
            let remedy = "pass the one that was made of this one, or None";
            return Err(problem(folder, format!("the optimizer belongs to another VarStore; {remedy}")));
        }
        let variables = self.variables.iter().flat_map(|variable| &variable.names).map(String::as_str);
        match repeated(stores.iter().map(|store| store.name)).or(repeated(variables)) {
            Some(name) => {
                Err(problem(folder, format!("the name {name:?} is given twice; name each store differently")))
            }
            None => Ok(()),
        }
    }
}

pub(super) fn repeated<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = BTreeSet::new();
    names.find(|name| !seen.insert(*name))
}
