//! Shards the variables of a `VarStore` in place.

use std::collections::BTreeSet;
use std::sync::Arc;

use globset::GlobBuilder;
use tch::nn::VarStore;

use super::aliases::{self, Destination, Placed, Vacated};
use super::builder::Plan;
use super::directive::{Directive, Style, layout};
use super::layers::{layer_within, layers_of, named_layers};
use crate::ffi::{Exclusive, autograd, script};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::{Axes, Layout};
use crate::parallel::gradients::{placed_like, shard_gradient};
use crate::parallel::{fsdp, recompute};
use crate::tensor::{Memory, Sharded, Sharding, VariableInfo, convert, deferred, dtype_name};
use crate::trace::{Label, Name};
use crate::variable::Variable;
use crate::{Error, Mesh, Result, dispatch};

/// What a plan makes of a variable.
struct Change {
    layout: Layout,
    fsdp_axes: Axes,
    /// The layers around it that the plan's `layers` and `recompute` name.
    layer: Option<String>,
    recomputed: Option<String>,
}

impl Plan {
    /// Turns every variable of `vs` into a DTensor in place, so the layers that hold them follow.
    ///
    /// Every rank must call it. Gradients move with their variables. A mistake in the plan, such as a glob that matches
    /// nothing, leaves the variables as they were.
    ///
    /// A view of a variable from before the plan follows it only if the variable stays replicated. If it is sharded, using
    /// either of the two after the other has changed is an error.
    pub fn apply(&self, vs: &mut VarStore, mesh: &Mesh) -> Result<()> {
        dispatch::install()?;
        let variables = Variable::all(&vs.variables_);
        let changes = self.changes(vs, &variables, mesh)?;
        if !self.recomputed.is_empty() {
            dispatch::install_recomputation()?;
        }
        let both = || variables.iter().zip(&changes);
        let placed = both().map(|(it, change)| Placed { name: it.name(), tensor: &it.tensor, layout: &change.layout });
        let destinations = aliases::destinations(&Vec::from_iter(placed), mesh.device())?;
        let (_guard, exclusive) = (tch::no_grad_guard(), Exclusive::variables(vs));
        let mut moves = Vec::new();
        for ((variable, change), destination) in both().zip(destinations) {
            let (tensor, info) = (&variable.tensor, info_of(variable)?);
            if change.layer.is_some() {
                info.chosen_layer.lock().clone_from(&change.layer);
            }
            if deferred::place(tensor, variable.name(), mesh, &change.layout, change.fsdp_axes) {
                continue;
            }
            let name = format!("the variable {:?}", variable.name());
            let vacated = if destination == Destination::Same { None } else { Some(Vacated::by(tensor, name)?) };
            let sharded = match destination {
                Destination::SharedWith(other) => convert::required(&variables[other].tensor, "Plan")?,
                _ => change.place(variable, mesh, destination == Destination::Same)?,
            };
            sharded.assign_to(variable.name());
            moves.extend(vacated.map(|it| (it, sharded.shard.memory.clone())));
            exclusive.adopt(tensor, &sharded.clone().into_tensor())?;
            moves.extend(move_gradient(variable, &sharded)?);
        }
        aliases::guard(moves)?;
        if !self.recomputed.is_empty() {
            let recomputed =
                Vec::from_iter(both().map(|(it, change)| Some(layer_within(change.recomputed.as_ref()?, it))));
            recompute::mark_layers(
                variables.iter().zip(&recomputed).map(|(it, layer)| (&it.tensor, layer.as_deref())),
            )?;
        }
        let layers = layers_of(&variables);
        fsdp::form_units(
            mesh,
            both().zip(&layers).map(|((it, change), layer)| (&it.tensor, &**layer, change.fsdp_axes)),
        )
    }

    /// A table of the layout that [`apply`](Self::apply) gives each variable, and of the bytes that each rank then holds.
    /// It changes nothing and does not communicate.
    pub fn describe(&self, vs: &VarStore, mesh: &Mesh) -> Result<String> {
        let ranks = Layout::replicated(&[], mesh.sizes()).all_coords();
        let (mut rows, mut totals) =
            (vec![["variable".to_owned(), "layout".into(), "bytes per rank".into()]], vec![0; ranks.len()]);
        let spread = |bytes: &[i64]| match (bytes.iter().min(), bytes.iter().max()) {
            (Some(least), Some(most)) if least < most => format!("{least} to {most}"),
            _ => bytes[0].to_string(),
        };
        let variables = Variable::all(&vs.variables_);
        for (Variable { names, tensor, .. }, Change { layout, fsdp_axes, .. }) in
            variables.iter().zip(self.changes(vs, &variables, mesh)?)
        {
            let itemsize = tensor.f_kind()?.elt_size_in_bytes() as i64;
            let held = |coords: &[usize]| {
                if layout.is_absent(coords) { 0 } else { layout.local_shape(coords).iter().product() }
            };
            let bytes: Vec<i64> = ranks.iter().map(|coords| held(coords) * itemsize).collect();
            for (total, bytes) in totals.iter_mut().zip(&bytes) {
                *total += bytes;
            }
            let note = if fsdp_axes.is_empty() { "" } else { " FSDP" };
            rows.push([names.join(" = "), layout.describe(&dtype_name(tensor), mesh.names()) + note, spread(&bytes)]);
        }
        rows.push(["total".into(), String::new(), spread(&totals)]);
        let [a, b, c] = [0, 1, 2].map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
        Ok(rows.iter().map(|[name, layout, bytes]| format!("{name:a$}  {layout:b$}  {bytes:>c$}\n")).collect())
    }

    /// The change of each of the `variables` of `vs`.
    fn changes(&self, vs: &VarStore, variables: &[Variable], mesh: &Mesh) -> Result<Vec<Change>> {
        let invalid = |problem: String| Error::invalid("Plan", problem);
        let axis = mesh.axis(&self.axis)?;
        if let Some(mistake) = &self.mistake {
            return Err(invalid(mistake.clone()));
        }
        if vs.device() != mesh.device() {
            return Err(invalid(format!(
                "the VarStore is on {:?}, not on the mesh's {:?}",
                vs.device(),
                mesh.device()
            )));
        }
        let paths = Vec::from_iter(variables.iter().map(Variable::paths));
        // Each variable's index, path and name, sorted by both spellings.
        let mut sorted = BTreeSet::new();
        for (index, variable) in variables.iter().enumerate() {
            for (path, name) in paths[index].iter().zip(&variable.names) {
                sorted.extend([path, name].map(|key| (&**key, index, &**path, &**name)));
            }
        }
        // By variable, the directives that match it, each with the path that it matches.
        let mut matches = vec![Vec::<(&Directive, &str)>::new(); variables.len()];
        for directive in &self.directives {
            let glob = GlobBuilder::new(&directive.glob).build().map_err(|error| invalid(error.to_string()))?;
            // Only the names that begin with the glob's plain text can match, so an entry per layer costs little.
            let (glob, start) =
                (glob.compile_matcher(), directive.glob.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default());
            let near = sorted.range((start, 0, "", "")..).take_while(|(key, ..)| key.starts_with(start));
            let mut is_used = false;
            for &(_, index, path, _) in near.filter(|(.., path, name)| directive.matches(&glob, path, name)) {
                matches[index].push((directive, path));
                is_used = true;
            }
            if !is_used {
                let what = if matches!(directive.style, Style::Place(_) | Style::FullyShard | Style::Stage(_)) {
                    "variable"
                } else {
                    "layer with a weight"
                };
                let names = Vec::from_iter(BTreeSet::from_iter(paths.iter().flatten()).into_iter().take(8));
                return Err(invalid(format!(
                    "{:?} matches no {what}; the first variables are {names:?}",
                    directive.glob
                )));
            }
        }

        let layers = named_layers("layers", &self.layers, variables).map_err(invalid)?;
        let recomputed = named_layers("recompute", &self.recomputed, variables).map_err(invalid)?;
        let change = |(index, (layer, recomputed)): (usize, _)| {
            let (layout, fsdp_axes) = layout(&variables[index].tensor, &matches[index], mesh, axis)
                .map_err(|error| invalid(format!("{}: {error}", paths[index][0])))?;
            Ok(Change { layout, fsdp_axes, layer, recomputed })
        };
        layers.into_iter().zip(recomputed).enumerate().map(change).collect()
    }
}

/// The first plan to place a variable also hooks its gradient, and has the ops of its TorchScript module run one by one.
fn info_of(variable: &Variable) -> Result<Arc<VariableInfo>> {
    if let Some(info) = VariableInfo::of(&variable.tensor) {
        return Ok(info);
    }
    shard_gradient(&variable.tensor)?;
    script::interpret(&variable.tensor)?;
    VariableInfo::attach(&variable.tensor)
}

/// Places the gradient that a variable may already have as the variable now is. Returns what a gradient that has moved has left,
/// and its new memory.
fn move_gradient(variable: &Variable, placed: &Sharded) -> Result<Option<(Vacated, Arc<Memory>)>> {
    let old = variable.tensor.grad();
    if !old.defined() {
        return Ok(None);
    }
    let vacated = Vacated::by(&old, format!("the gradient of {:?}", variable.name()))?;
    let mut gradient = old.shallow_clone();
    let before = Sharded::of(&old)?.map(|it| it.shard.memory);
    if before.is_none() {
        // It belongs to rank 0's values, as the variable now does.
        let (name, layout) = (Name::variable(variable.name()).gradient(), |_: &[i64]| Ok(placed.layout()));
        let (label, dense) = (Label::new("distribute", name, placed.fingerprint()), old.f_to_dense(None, false)?);
        gradient = convert::distribute(&label, &dense, placed.mesh(), layout, Axes::NONE, false)?.into_tensor();
    }
    let gradient = placed_like(placed, &gradient)?;
    autograd::set_grad(&variable.tensor, Some(&gradient));
    let memory = convert::required(&gradient, "Plan")?.shard.memory;
    Ok((!before.is_some_and(|it| Arc::ptr_eq(&it, &memory))).then_some((vacated, memory)))
}

impl Change {
    /// The variable's values in its new layout. They keep their memory if `in_place`.
    fn place(&self, variable: &Variable, mesh: &Mesh, in_place: bool) -> Result<Sharded> {
        let Self { layout, fsdp_axes, .. } = self;
        match Sharded::of(&variable.tensor)? {
            Some(mut current) if in_place => {
                current.shard.sharding = Sharding::new(mesh, layout, *fsdp_axes);
                Ok(current)
            }
            Some(current) => convert::moved(&current, layout, *fsdp_axes),
            None => {
                let label =
                    Label::new("distribute", Name::variable(variable.name()), Fingerprint::of(hash(variable.name())));
                convert::distribute(&label, &variable.tensor, mesh, |_| Ok(layout.clone()), *fsdp_axes, in_place)
            }
        }
    }
}
