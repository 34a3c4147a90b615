//! How the tokens and the experts are placed, and this rank's parts of them.

use tch::Tensor;

use super::route::OP;
use crate::layout::{Layout, Part};
use crate::parallel::fsdp::Temporaries;
use crate::scopes::{self, Move};
use crate::tensor::Sharded;
use crate::tensor::convert::{from_local, redistribute, to_local};
use crate::trace::Label;
use crate::{Mesh, Reduce, Result};

/// Along each mesh axis:
///
/// | Tokens | Experts | What happens |
/// |---|---|---|
/// | cut | cut | Rows travel to their experts and back. |
/// | replicated | cut | Each rank serves its own experts, and the result is a pending sum. |
/// | cut | replicated | Each rank serves its own tokens, and the experts' gradients are pending sums. |
pub(super) struct ExpertLayouts {
    /// `None` if all operands are plain.
    pub mesh: Option<Mesh>,
    /// Of one value per token, and of one per expert. They have the same owners.
    pub tokens: Layout,
    pub experts: Layout,
}

impl ExpertLayouts {
    /// `per_token` are the tokens, their choices and their gates.
    pub(super) fn of(per_token: &[Tensor], stacks: &[Tensor]) -> Result<Self> {
        let sizes = [&per_token[0], &stacks[0]].map(|it| [it.size()[0]]);
        let first = per_token.iter().chain(stacks).find_map(|it| Sharded::of(it).transpose()).transpose()?;
        let Some(mesh) = first.map(|it| it.mesh().clone()) else {
            let [tokens, experts] = sizes.map(|shape| Layout::replicated(&shape, &[]));
            return Ok(Self { mesh: None, tokens, experts });
        };
        let along_dim_0 = |tensors: &[Tensor]| {
            let layout = |it: &Tensor| {
                Ok(Layout::new(
                    &it.size()[..1],
                    mesh.sizes(),
                    Sharded::on(it, &mesh, OP)?.non_fsdp_cuts(|cut| cut.dim == 0).parts,
                ))
            };
            tensors.iter().map(layout).collect::<Result<Vec<_>>>()
        };
        let (of_tokens, of_stacks) = (along_dim_0(per_token)?, along_dim_0(stacks)?);
        let leading = |own: &[Layout]| {
            let cuts = own.iter().find(|it| it.is_split()).unwrap_or(&own[0]);
            let cuts = cuts.map(|_, part| part.cut().map_or(Part::Replicate, Part::Cut));
            of_tokens.iter().chain(&of_stacks).fold(cuts, |layout, other| layout.or_owned_as(other))
        };
        let (tokens, experts) = (leading(&of_tokens), leading(&of_stacks));
        Ok(Self { mesh: Some(mesh), tokens, experts })
    }

    pub(super) fn coords(&self) -> &[usize] {
        self.mesh.as_ref().map_or(&[], Mesh::coords)
    }

    /// The axes along which the ranks serve different rows.
    pub(super) fn cut_axes(&self) -> impl Iterator<Item = usize> {
        let is_cut = |&axis: &usize| [&self.tokens, &self.experts].iter().any(|it| it.parts[axis].cut().is_some());
        (0..self.coords().len()).filter(is_cut)
    }

    /// This rank's rows of a tensor that has one for each token.
    pub(super) fn of_tokens(&self, tensor: &Tensor) -> Result<Tensor> {
        let Some(mesh) = &self.mesh else { return Ok(tensor.shallow_clone()) };
        let of_grad = with_terms(&self.tokens, &self.experts, &tensor.size());
        check_scopes(tensor, mesh, &of_grad.reduced())?;
        to_local(&redistribute(tensor, mesh, &of_grad.reduced())?, &of_grad, false)
    }

    /// This rank's experts of a stack. An FSDP-sharded stack is gathered into a temporary.
    pub(super) fn of_experts(&self, stack: &Tensor, temporaries: &mut Temporaries) -> Result<Tensor> {
        let Some(mesh) = &self.mesh else { return Ok(stack.shallow_clone()) };
        // An axis of one rank keeps its cut, or the stack would be copied.
        let now = Sharded::on(stack, mesh, OP)?.layout();
        let of_grad = with_terms(&self.experts, &self.tokens, &stack.size());
        let of_grad = of_grad.map(|axis, part| if mesh.sizes()[axis] == 1 { now.parts[axis] } else { part });
        check_scopes(stack, mesh, &of_grad.reduced())?;
        to_local(&temporaries.gather(OP, stack, mesh, of_grad.reduced())?, &of_grad, false)
    }

    /// The result of this width whose part on this rank is `local`.
    pub(super) fn result(&self, label: &Label, local: Tensor) -> Result<Tensor> {
        let Some(mesh) = &self.mesh else { return Ok(local) };
        let layout = with_terms(&self.tokens, &self.experts, &[self.tokens.shape[0], local.size()[1]]);
        from_local(&local.f_narrow(1, 0, layout.local_shape(mesh.coords())[1])?, mesh, &layout, false, label)
    }
}

/// `own` for a tensor of `shape`, as a pending sum along the axes that only `other` cuts.
fn with_terms(own: &Layout, other: &Layout, shape: &[i64]) -> Layout {
    let part = |(&own, other): (&Part, &Part)| {
        if own == Part::Replicate && other.cut().is_some() { Part::Partial(Reduce::Sum) } else { own }
    };
    Layout::new(shape, &own.mesh, own.parts.iter().zip(&other.parts).map(part))
}

fn check_scopes(tensor: &Tensor, mesh: &Mesh, target: &Layout) -> Result<()> {
    let source = Sharded::on(tensor, mesh, OP)?;
    scopes::check_steps(OP, Move::Operand, &source, target)?;
    scopes::check_change(OP, &source, target, ["because an expert takes whole rows and weights", "Shard only dim 0"])
}
