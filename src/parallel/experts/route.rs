//! Dispatches each token's rows to their experts, and combines the results.
//!
//! How many rows go where changes from step to step, so they are plain tensors, and no layout describes them.

use tch::Tensor;

use crate::ffi::autograd::attach;
use crate::ffi::devices::upload;
use crate::ffi::is_fake_mode;
use crate::graph::EXPERTS;
use crate::layout::{Layout, Part, Ranges};
use crate::trace::Label;
use crate::{Mesh, Result};

pub(super) const OP: &str = EXPERTS;

/// Some rows of a tensor, in a new order.
struct Permutation {
    positions: Vec<i64>,
    /// How many rows the tensor has.
    among: i64,
}

/// One all-to-all of rows.
#[derive(Clone)]
struct AllToAll {
    label: Label,
    mesh: Mesh,
    axis: usize,
    /// How many rows go to each member, and come from each.
    sent: Vec<usize>,
    received: Vec<usize>,
}

/// A *pair* is a token and one of its choices, numbered row by row. The route picks among the pairs, and after each hop among the
/// rows that arrived.
///
/// Let rank 0 hold experts 0 and 1, and its pairs choose 3, 0 and 2. It picks the pairs 1, 2 and 0, and sends one row to itself
/// and two to rank 1. If that sends a row for expert 0 and one for expert 1, the three rows are in the order of their experts.
pub(super) struct Route {
    first: Permutation,
    legs: Vec<(AllToAll, Permutation)>,
    /// How many rows each expert gets on this rank.
    pub counts: Vec<usize>,
}

/// The positions of the rows for each expert.
type ByExpert = Vec<Vec<i64>>;

fn experts_in(share: &Ranges) -> impl Iterator<Item = usize> + '_ {
    share.iter().cloned().flatten().map(|expert| expert as usize)
}

impl Route {
    /// For pairs that choose these experts, which are in range. `tokens` and `experts` say how both are placed.
    pub(super) fn new(
        label: &Label,
        chosen: &[i64],
        mesh: Option<&Mesh>,
        tokens: &Layout,
        experts: &Layout,
    ) -> Result<Self> {
        let mut rows: ByExpert = vec![Vec::new(); experts.shape[0] as usize];
        for (pair, &expert) in (0..).zip(chosen) {
            rows[expert as usize].push(pair);
        }
        let (mut picks, mut hops, mut among) = (Vec::new(), Vec::new(), chosen.len() as i64);
        for (mesh, (axis, _)) in
            mesh.filter(|it| !experts.is_absent(it.coords())).into_iter().cycle().zip(experts.cuts())
        {
            let so_far = experts.map(|other, part| if other > axis { Part::Replicate } else { part });
            let shares = so_far.owned_along(axis, 0, mesh.coords());
            let (mine, mut next): (_, ByExpert) = (&shares[mesh.coords()[axis]], vec![Vec::new(); rows.len()]);
            if tokens.parts[axis].cut().is_none() {
                // All members have these tokens, and each serves its own experts.
                for expert in experts_in(mine) {
                    next[expert] = std::mem::take(&mut rows[expert]);
                }
            } else {
                let own = Vec::from_iter(rows.iter().map(|it| it.len() as i64));
                let all =
                    mesh.group(axis).all_gather(label, &Tensor::f_from_slice(&own)?, &vec![own.len(); shares.len()])?;
                // A simulated rank is alone, and takes the others' tokens to choose as its own do.
                let all = if is_fake_mode() { own.repeat(shares.len()) } else { Vec::try_from(all)? };
                let (mut received, mut arrived) = (Vec::new(), 0);
                for theirs in all.chunks(own.len()) {
                    received.push(experts_in(mine).map(|expert| theirs[expert] as usize).sum());
                    for expert in experts_in(mine) {
                        next[expert].extend(arrived..arrived + theirs[expert]);
                        arrived += theirs[expert];
                    }
                }
                let sent =
                    shares.iter().map(|share| experts_in(share).map(|expert| rows[expert].len()).sum()).collect();
                let positions = shares.iter().flat_map(experts_in).flat_map(|expert| &rows[expert]).copied().collect();
                picks.push(Permutation { positions, among: std::mem::replace(&mut among, arrived) });
                hops.push(AllToAll { label: label.clone(), mesh: mesh.clone(), axis, sent, received });
            }
            rows = next;
        }
        picks.push(Permutation { positions: rows.concat(), among });
        let first = picks.remove(0);
        Ok(Self { first, legs: hops.into_iter().zip(picks).collect(), counts: rows.iter().map(Vec::len).collect() })
    }

    /// The rows of this rank's experts, in their order. Each of the `tokens` has this many `choices`.
    pub(super) fn dispatch(&self, tokens: &Tensor, choices: i64) -> Result<Tensor> {
        let rows = tokens.f_index_select(0, &self.tokens(choices, tokens)?)?;
        self.legs
            .iter()
            .try_fold(rows, |rows, (hop, pick)| Ok(hop.apply(&rows)?.f_index_select(0, &pick.index(&rows)?)?))
    }

    /// Per token, the sum of this rank's experts' `results` for it, each times its gate.
    pub(super) fn combine(&self, results: Tensor, gates: &Tensor, choices: i64) -> Result<Tensor> {
        let results = self.legs.iter().rev().try_fold(results, |rows, (hop, pick)| {
            hop.reversed().apply(&zero_rows(pick.among, &rows)?.f_index_copy(0, &pick.index(&rows)?, &rows)?)
        })?;
        let own_gates = gates.f_flatten(0, 1)?.f_index_select(0, &self.first.index(gates)?)?;
        let terms = results.f_mul(&own_gates.f_unsqueeze(1)?)?;
        Ok(zero_rows(gates.size()[0], &terms)?.f_index_add_(0, &self.tokens(choices, gates)?, &terms)?)
    }

    /// The tokens of the first pick's pairs, on the device of `like`.
    fn tokens(&self, choices: i64, like: &Tensor) -> Result<Tensor> {
        upload(
            &Tensor::f_from_slice(&Vec::from_iter(self.first.positions.iter().map(|pair| pair / choices)))?,
            like.device(),
        )
    }
}

/// This many rows of zeros, as wide as those of `like`.
fn zero_rows(rows: i64, like: &Tensor) -> Result<Tensor> {
    Ok(Tensor::f_zeros([rows, like.size()[1]], (like.f_kind()?, like.device()))?)
}

impl Permutation {
    fn index(&self, like: &Tensor) -> Result<Tensor> {
        upload(&Tensor::f_from_slice(&self.positions)?, like.device())
    }
}

impl AllToAll {
    fn reversed(&self) -> Self {
        Self { sent: self.received.clone(), received: self.sent.clone(), ..self.clone() }
    }

    /// It is differentiable.
    fn apply(&self, rows: &Tensor) -> Result<Tensor> {
        let width = rows.size()[1];
        let [sent, received] =
            [&self.sent, &self.received].map(|all| Vec::from_iter(all.iter().map(|rows| rows * width as usize)));
        let flat = self.mesh.group(self.axis).all_to_all(&self.label, &rows.f_detach()?, &sent, &received)?;
        let (arrived, back) =
            (flat.f_view([self.received.iter().sum::<usize>() as i64, width])?.f_data()?, self.reversed());
        attach(arrived, &[rows], &[], move |grad, _, _| Ok(vec![Some(back.apply(grad)?)]))
    }
}
