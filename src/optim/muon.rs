//! Muon: momentum, orthogonalized by Newton-Schulz iteration.

use std::fmt;

use tch::nn::{self, VarStore};
use tch::{Kind, Tensor};

use super::adamw;
use super::batch::{Batch, Update};
use super::optimizer::{Optimizer, inherent_methods};
use super::sgd::add_multiple;
use super::state::{State, not_negative};
use crate::ffi::Op;
use crate::ffi::devices::without_autocast;
use crate::tensor::coalesced::map_whole;
use crate::{Result, dispatch};

const NAME: &str = "Muon";

/// The settings of [`Muon`]. The defaults are those of `torch.optim.Muon`.
#[derive(Clone, Copy, Debug)]
pub struct MuonConfig {
    /// How much of its last value the average of the gradients keeps.
    pub momentum: f64,
    /// Whether to use Nesterov's momentum.
    pub nesterov: bool,
    /// The decoupled weight decay, also of the variables that AdamW updates.
    pub wd: f64,
    /// The `a`, `b` and `c` of the iteration `X = a X + (b G + c G G) X`, where `G` is `X` times its transpose.
    pub ns_coefficients: [f64; 3],
    /// The number of iterations.
    pub ns_steps: usize,
    /// The least norm that a matrix is divided by before the iterations.
    pub eps: f64,
    /// Scales a matrix's rate by `0.2 sqrt(max(rows, columns))`, so that AdamW's rate suits it. Otherwise the factor is
    /// `sqrt(max(1, rows / columns))`.
    pub match_rms_adamw: bool,
    /// For the other variables. Its `wd` is not used.
    pub adamw: nn::AdamW,
}

impl Default for MuonConfig {
    fn default() -> Self {
        Self {
            momentum: 0.95,
            nesterov: true,
            wd: 0.1,
            ns_coefficients: [3.4445, -4.775, 2.0315],
            ns_steps: 5,
            eps: 1e-7,
            match_rms_adamw: false,
            adamw: nn::AdamW::default(),
        }
    }
}

/// Muon for real matrices, with the updates of `torch.optim.Muon`, and AdamW for all other variables.
///
/// Each matrix is orthogonalized on one rank, in bf16. Many matrices travel in one all-to-all.
///
/// ```
/// use tch::{Device, Tensor, nn};
/// use tch_dtensor::optim::{Muon, MuonConfig};
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// let embed = nn::embedding(vs.root() / "embed", 10, 4, Default::default());
/// let layer = nn::linear(vs.root() / "layer", 4, 4, Default::default());
/// let config = MuonConfig { match_rms_adamw: true, ..Default::default() };
/// let mut optimizer = Muon::new(&vs, config, 1e-3)?.except(|name| name.starts_with("embed"));
/// optimizer.backward_step(&Tensor::from_slice(&[3i64]).apply(&embed).apply(&layer).square().sum(None))?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub struct Muon {
    state: State,
    config: MuonConfig,
    is_excepted: Box<dyn Fn(&str) -> bool + Send>,
}

impl Muon {
    /// An optimizer of the trainable variables of `vs`, later ones included.
    pub fn new(vs: &VarStore, config: MuonConfig, lr: f64) -> Result<Self> {
        not_negative(NAME, "the momentum", config.momentum)?;
        not_negative(NAME, "eps", config.eps)?;
        adamw::check(NAME, &config.adamw)?;
        // On a CPU without bf16 instructions, libtorch's own products would take most of a step.
        dispatch::install_faster_kernels()?;
        Ok(Self { state: State::new(NAME, vs, lr, config.wd)?, config, is_excepted: Box::new(|_| false) })
    }

    /// Leaves the matrices with these names to AdamW, as is usual for embeddings and the head.
    #[must_use]
    pub fn except(self, is_excepted: impl Fn(&str) -> bool + Send + 'static) -> Self {
        Self { is_excepted: Box::new(is_excepted), ..self }
    }

    fn orthogonalizes(&self, name: &str, variable: &Tensor) -> bool {
        variable.dim() == 2 && !variable.is_complex() && !(self.is_excepted)(name)
    }

    fn update_all(&self, updates: &mut [Update], skips: Option<&Tensor>) -> Result<()> {
        let (mut matrices, others): (Vec<_>, Vec<_>) =
            updates.iter_mut().partition(|it| self.orthogonalizes(&it.name, &it.weight));
        adamw::fused(&self.config.adamw, &Vec::from_iter(others.iter().map(|it| &**it)), None, skips)?;

        let directions = matrices.iter_mut().map(|update| update.run(skips, |update| self.direction(update)));
        let directions = map_whole(NAME, directions.collect::<Result<_>>()?, |matrix| self.orthogonalized(matrix))?;
        for (update, direction) in matrices.into_iter().zip(directions) {
            update.run(skips, |update| {
                let weight = update.weight.f_mul_scalar_(1.0 - update.lr * update.weight_decay)?;
                add_multiple(&weight, &direction, -update.lr * self.rate_factor(weight.size2()?))
            })?;
        }
        Ok(())
    }

    /// Updates the momentum, and gives the matrix to orthogonalize.
    fn direction(&self, Update { gradient, buffers, .. }: &mut Update) -> Result<Tensor> {
        let MuonConfig { momentum, nesterov, .. } = self.config;
        let average = buffers[0].f_lerp_(gradient, 1.0 - momentum)?;
        let direction = if nesterov { gradient.f_lerp(&average, momentum)? } else { average };
        Ok(direction.f_to_kind(Kind::BFloat16)?)
    }

    /// A plain matrix with its singular values brought near 1.
    fn orthogonalized(&self, matrix: &Tensor) -> Result<Tensor> {
        let MuonConfig { ns_coefficients: [a, b, c], ns_steps, eps, .. } = self.config;
        let addmm = |beta: f64, addend: &Tensor, alpha: f64, left: &Tensor, right: &Tensor| -> Result<Tensor> {
            let arguments = [addend.into(), left.into(), right.into(), beta.into(), alpha.into()];
            Ok(Op::call_named("addmm", arguments)?[0].to_tensor().unwrap_or_default())
        };
        // The Gram matrix of a wide matrix is the smaller one.
        let (rows, columns) = matrix.size2()?;
        let turned = |it: &Tensor| if rows > columns { it.f_tr() } else { Ok(it.shallow_clone()) };
        without_autocast(matrix.device(), || {
            let mut x = turned(&matrix.f_div(&matrix.f_norm()?.f_clamp_min(eps)?)?)?;
            for _ in 0..ns_steps {
                let gram = x.f_mm(&x.f_tr()?)?;
                x = addmm(a, &x, 1.0, &addmm(b, &gram, c, &gram, &gram)?, &x)?;
            }
            Ok(turned(&x)?)
        })
    }

    fn rate_factor(&self, (rows, columns): (i64, i64)) -> f64 {
        let (rows, columns) = (rows as f64, columns as f64);
        if self.config.match_rms_adamw { 0.2 * rows.max(columns).sqrt() } else { (rows / columns).max(1.0).sqrt() }
    }
}

inherent_methods!(Muon);

impl Optimizer for Muon {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn buffers(&self, name: &str, variable: &Tensor) -> &[&str] {
        if self.orthogonalizes(name, variable) { &["momentum_buffer"] } else { adamw::moments(&self.config.adamw) }
    }

    fn update(&self, update: &mut Update) -> Result<()> {
        self.update_all(std::slice::from_mut(update), None)
    }

    fn update_batch(&self, batch: &mut Batch) -> Result<()> {
        batch.clip()?;
        self.update_all(&mut batch.updates, batch.skips.as_ref())
    }
}

impl fmt::Debug for Muon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME).field("state", &self.state).field("config", &self.config).finish_non_exhaustive()
    }
}
