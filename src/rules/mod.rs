//! What each op family allows, and the engine that chooses. Rules name kernels and hold none; nothing here knows libtorch.

mod call;
pub(crate) mod engine;
mod families;
pub(crate) mod refusal;
mod rule;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(crate) use call::{Arg, Call, Number, Operand, Output};
pub(crate) use families::{cumsum, histc, place_of_indices, pointwise, softmax, with_index};
pub use rule::Rule;
pub(crate) use rule::{Kernel, Label, Size};

/// The rule for one call of an op, or `None` if its arguments leave only the fallback.
pub(crate) type RuleFn = Arc<dyn Fn(&Call) -> Option<Rule> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Entry {
    Rule(RuleFn),
    /// libtorch defines the op by others that have rules.
    Decompose,
}

/// Entries by op name. `sum` stands for all its overloads, in place too; `max.dim` and `max.default` for one.
#[derive(Default)]
pub(crate) struct Table(FxHashMap<String, Entry>);

impl Table {
    pub(crate) fn builtin() -> Self {
        let mut table = Self::default();
        families::register(&mut table);
        table
    }

    /// Gives one rule to each of the whitespace-separated `names`.
    pub(crate) fn rule<R>(&mut self, names: &str, rule: impl Fn(&Call) -> R + Send + Sync + 'static)
    where
        R: Into<Option<Rule>>,
    {
        self.insert(names, &Entry::Rule(Arc::new(move |call| rule(call).into())));
    }

    fn decompose(&mut self, names: &str) {
        self.insert(names, &Entry::Decompose);
    }

    fn insert(&mut self, names: &str, entry: &Entry) {
        self.0.extend(names.split_whitespace().map(|name| (name.to_owned(), entry.clone())));
    }

    #[cfg(test)]
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(crate) fn get(&self, name: &str, overload: &str) -> Option<&Entry> {
        let overload = if overload.is_empty() { "default" } else { overload };
        let by = |name: &str| self.0.get(&format!("{name}.{overload}")).or_else(|| self.0.get(name));
        by(name).or_else(|| by(functional_name(name)))
    }
}

/// `add` for `add_`.
pub(crate) fn functional_name(name: &str) -> &str {
    name.strip_suffix('_').filter(|name| !name.ends_with('_')).unwrap_or(name)
}
