//! The one definition of a layer. FSDP gathers a layer at a time, recomputation drops a layer's activations, and `recommend`
//! makes stages of whole layers. A glob in a plan names layers in the same way for all three.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use globset::{Glob, GlobMatcher};

use crate::tensor::VariableInfo;
use crate::variable::Variable;

/// The modules around a variable, from the outermost: the parts of its path that end before a dot.
pub(super) fn modules_of(variable: &str) -> impl Iterator<Item = &str> {
    variable.match_indices('.').map(|(end, _)| &variable[..end])
}

/// Whether a glob matches the variable with this [path](Variable::paths) and name, or `part` of the path, which is a module
/// around the variable. A TorchScript module's may be spelled either way: `layers.0` or `layers_0`.
pub(super) fn names_part(glob: &GlobMatcher, part: &str, path: &str, name: &str) -> bool {
    let flattened = if part.len() == path.len() { name } else { &name[..part.len()] };
    glob.is_match(part) || flattened != part && glob.is_match(flattened)
}

/// For each variable, the outermost module that one of the globs names. `method` is the plan's, for errors.
pub(super) fn named_layers(
    method: &str,
    globs: &[String],
    variables: &[Variable],
) -> Result<Vec<Option<String>>, String> {
    let paths = Vec::from_iter(variables.iter().map(Variable::paths));
    let mut layers: Vec<Option<&str>> = vec![None; variables.len()];
    for glob in globs {
        let (matcher, mut is_used) = (Glob::new(glob).map_err(|error| error.to_string())?.compile_matcher(), false);
        for ((variable, paths), layer) in variables.iter().zip(&paths).zip(&mut layers) {
            let mut both = paths.iter().zip(&variable.names);
            let named = both.find_map(|(path, name)| modules_of(path).find(|it| names_part(&matcher, it, path, name)));
            is_used |= named.is_some();
            *layer = layer.iter().copied().chain(named).min();
        }
        if !is_used {
            let first = Vec::from_iter(paths.iter().take(8).map(|paths| &paths[0]));
            return Err(format!("{method}({glob:?}) matches no layer; the first variables are {first:?}"));
        }
    }
    Ok(layers.into_iter().map(|it| it.map(str::to_owned)).collect())
}

/// The layer of each variable of a store: the one that a plan has chosen, or else its [default](default_layers).
pub(super) fn layers_of(variables: &[Variable]) -> Vec<String> {
    let paths = Vec::from_iter(variables.iter().map(Variable::paths));
    let defaults = default_layers(&Vec::from_iter(paths.iter().map(|paths| &*paths[0])));
    variables
        .iter()
        .zip(defaults)
        .map(|(variable, default)| chosen_layer(variable).unwrap_or_else(|| default.into()))
        .collect()
}

/// The layer of a variable inside `module`, which a plan names for recomputation: a chosen layer that is part of the module, or else
/// all of the module.
pub(super) fn layer_within(module: &str, variable: &Variable) -> String {
    chosen_layer(variable).filter(|layer| modules_of(layer).any(|it| it == module)).unwrap_or_else(|| module.into())
}

fn chosen_layer(variable: &Variable) -> Option<String> {
    VariableInfo::of(&variable.tensor)?.chosen_layer.lock().clone()
}

/// A variable's layer is its path up to the first layer number. A number counts if it is a whole component of the path, if it is 0,
/// or if another variable has a different number in its place. So `gpt2.h.3.attn.weight` is in `gpt2.h.3`.
///
/// Without such a number, a `weight` and a `bias` are in their module, as are a recurrent layer's `weight_ih_l0` and the like. Any
/// other variable is a layer by itself.
fn default_layers<'a>(variables: &[&'a str]) -> Vec<&'a str> {
    let paths = Vec::from_iter(variables.iter().map(|it| without_weight_or_bias(it)));
    let mut numbers_after = BTreeMap::<&str, BTreeSet<&str>>::new();
    for path in &paths {
        for number in numbers_in(path) {
            numbers_after.entry(&path[..number.start]).or_default().insert(&path[number]);
        }
    }
    let layer = |path: &'a str| {
        let is_layer_number = |number: &Range<usize>| {
            let (before, after) = (&path[..number.start], &path[number.end..]);
            let is_component =
                (before.is_empty() || before.ends_with('.')) && (after.is_empty() || after.starts_with('.'));
            is_component || &path[number.clone()] == "0" || numbers_after[before].len() > 1
        };
        numbers_in(path).into_iter().find(is_layer_number).map_or(path, |number| &path[..number.end])
    };
    paths.iter().copied().map(layer).collect()
}

fn without_weight_or_bias(variable: &str) -> &str {
    let (module, last) = variable.rsplit_once('.').unwrap_or(("", variable));
    if ["weight", "bias"].contains(&last.split('_').next().unwrap_or(last)) { module } else { variable }
}

/// Where the runs of digits are.
fn numbers_in(path: &str) -> Vec<Range<usize>> {
    let mut numbers = Vec::<Range<usize>>::new();
    for (at, _) in path.match_indices(|it: char| it.is_ascii_digit()) {
        match numbers.last_mut() {
            Some(last) if last.end == at => last.end += 1,
            _ => numbers.push(at..at + 1),
        }
    }
    numbers
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_layer_ends_at_the_first_number_that_counts_layers() {
        let (variables, layers): (Vec<_>, Vec<_>) = [
            ("model.layers.12.mlp.fc1.weight", "model.layers.12"),
            ("model.layers.12.mlp.fc2.weight", "model.layers.12"),
            ("gpt2.h.0.weight", "gpt2.h.0"),
            ("gpt2.h.1.attn.c_proj.bias", "gpt2.h.1"),
            ("gpt2.wte.weight", "gpt2.wte"),
            ("t5.block2.mlp.0.weight", "t5.block2"),
            ("t5.block3.attention.scale", "t5.block3"),
            ("only0.attention.scale", "only0"),
            ("h1_up", "h1"),
            ("h2_up", "h2"),
            ("weights.7", "weights.7"),
            ("w10", "w10"),
            ("model.norm.weight", "model.norm"),
            ("lstm.bias_hh_l0", "lstm"),
            ("lstm.bias_hh_l1", "lstm"),
            ("model.positions", "model.positions"),
            ("bias", ""),
        ]
        .into_iter()
        .unzip();
        assert_eq!(super::default_layers(&variables), layers);
    }
}
