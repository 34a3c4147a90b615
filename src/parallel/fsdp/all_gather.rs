//! All-gathers an FSDP unit, keeps it while its layer runs, and prefetches the next one.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use tch::{Kind, Tensor};

use super::unit::{Member, Unit};
use crate::comm::Work;
use crate::context::{self, Mode};
use crate::ffi::Geometry;
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::devices::autocast_scope;
use crate::fingerprint::Fingerprint;
use crate::layout::Parts;
use crate::tensor::movement::{Transfer, describe_move};
use crate::tensor::{Sharded, Stamp};
use crate::trace::{CollectiveKind, Label, Moved};
use crate::{Mesh, Result};

#[derive(Default)]
pub(super) struct AllGathers {
    current: Option<GatheredUnit>,
    prefetched: Option<GatheredUnit>,
    /// If the last read finished a unit: that unit, and whether backward read it.
    just_finished: Option<(Weak<Unit>, bool)>,
    /// In forward and in backward, the last unit to be read for the first time.
    newest: [Weak<Unit>; 2],
}

/// Every unit that has been gathered inside `keep_gathered`, by its address.
#[derive(Default)]
pub(super) struct KeptUnits(RefCell<FxHashMap<*const Unit, GatheredUnit>>);

impl Mode for KeptUnits {}

/// A unit that is gathered, or whose all-gather has been started.
struct GatheredUnit {
    unit: Weak<Unit>,
    axis: usize,
    /// One for each of the unit's [members](Member), in order.
    variables: Vec<GatheredVariable>,
    work: Option<(Work, Vec<Transfer>)>,
}

struct GatheredVariable {
    /// Among the unit's variables.
    index: usize,
    stamp: Stamp,
    /// The variable's geometry and parts when it was gathered.
    form: (Geometry, Parts),
    /// The dtype that it was cast to before the all-gather, if any.
    narrow: Option<Kind>,
    local: Tensor,
    is_read: bool,
}

impl GatheredVariable {
    fn is_copy_of(&self, Sharded { shard, geometry }: &Sharded) -> bool {
        self.stamp.is_of(&shard.memory)
            && self.stamp.is_current()
            && (&self.form.0, &self.form.1) == (geometry, &shard.sharding.parts)
    }

    fn is_too_narrow_for(&self, narrow: Option<Kind>) -> bool {
        self.narrow.is_some() && self.narrow != narrow
    }
}

impl AllGathers {
    /// The gathered local tensor of the unit's variable at `index`, which `op` must not write. It may be in the `narrow` dtype.
    pub(super) fn read(
        &mut self,
        op: &'static str,
        unit: &Arc<Unit>,
        (index, member): (usize, &Member),
        narrow: Option<Kind>,
    ) -> Result<Tensor> {
        let (mesh, backward) = (member.sharded.mesh(), in_backward());
        let kept_units = context::current::<KeptUnits>();
        let mut kept = kept_units.as_ref().and_then(|it| it.0.borrow_mut().remove(&Arc::as_ptr(unit)));
        let keeps_unit = self.learn_access(unit, index, narrow, kept.as_mut());
        let serves = |gathered: &mut GatheredUnit| {
            gathered
                .variable(unit, index)
                .is_some_and(|it| it.is_copy_of(&member.sharded) && !it.is_too_narrow_for(narrow))
        };
        let mut gathered = if let Some(current) = kept.take_if(serves).or_else(|| self.current.take_if(serves)) {
            current
        } else {
            drop(kept);
            // A lone variable, such as a norm that all layers share, is dropped at once. The layer around it stays gathered.
            let is_brief = unit.variables.len() == 1 && !keeps_unit;
            let is_replaced = |other: &mut GatheredUnit| !is_brief || other.is_of(unit);
            self.current.take_if(is_replaced);
            let prefetched = self.prefetched.take_if(serves);
            if let Some(mispredicted) = self.prefetched.take_if(is_replaced) {
                mispredicted.finish(mesh)?;
            }
            let started = match prefetched {
                Some(prefetched) => prefetched,
                None => GatheredUnit::start(op, unit, mesh)?,
            };
            let gathered = started.finish(mesh)?;
            self.prefetch(op, unit, &member.sharded)?;
            gathered
        };
        let variable = gathered.variable(unit, index).expect("a member is gathered with its unit");
        variable.is_read = true;
        let local = variable.local.shallow_clone();
        if let Some(kept_units) = kept_units {
            kept_units.0.borrow_mut().insert(Arc::as_ptr(unit), gathered);
        } else if gathered.variables.iter().all(|it| it.is_read) && !keeps_unit {
            self.just_finished = Some((gathered.unit, backward));
        } else {
            self.current = Some(gathered);
        }
        Ok(local)
    }

    /// Updates the unit's access pattern with a read. Says whether to keep the unit after each of its variables has been read.
    fn learn_access(
        &mut self,
        unit: &Arc<Unit>,
        index: usize,
        narrow: Option<Kind>,
        kept: Option<&mut GatheredUnit>,
    ) -> bool {
        let (mut access, backward) = (unit.access.lock(), in_backward());
        for gathered in self.current.iter_mut().chain(&mut self.prefetched).chain(kept) {
            if gathered.variable(unit, index).is_some_and(|it| it.is_too_narrow_for(narrow)) {
                access.note_too_narrow(index);
            }
        }
        if !backward {
            access.set_autocast(autocast_scope());
        }
        access.note_read(index, narrow);
        // Without gradients nothing says when a pass ends, so no unit is kept for being read again.
        let trains = grad_enabled() || backward;
        let is_again = |(last, pass): (Weak<Unit>, bool)| last.as_ptr() == Arc::as_ptr(unit) && pass == backward;
        access.is_reread |= self.just_finished.take().is_some_and(is_again) && trains;
        access.is_reread && trains
    }

    /// Starts to gather the unit that followed this one when both were first read. `like` is one of this unit's variables.
    fn prefetch(&mut self, op: &'static str, unit: &Arc<Unit>, like: &Sharded) -> Result<()> {
        let (backward, mesh) = (in_backward(), like.mesh());
        let pass = usize::from(backward);
        let known = unit.access.lock().next[pass].clone();
        let Some(next) = known else {
            unit.access.lock().next[pass] = Some(Weak::new());
            if let Some(before) = std::mem::replace(&mut self.newest[pass], Arc::downgrade(unit)).upgrade() {
                before.access.lock().next[pass] = Some(Arc::downgrade(unit));
            }
            return Ok(());
        };
        let overlaps = |next: &Arc<Unit>| mesh.group(next.axis).overlaps(&like.shard.local());
        let is_kept = context::current::<KeptUnits>().is_some_and(|it| it.0.borrow().contains_key(&next.as_ptr()));
        if let Some(next) = next.upgrade().filter(|next| self.prefetched.is_none() && !is_kept && overlaps(next)) {
            if !backward {
                next.access.lock().set_autocast(autocast_scope());
            }
            self.prefetched = Some(GatheredUnit::start(op, &next, mesh)?);
        }
        Ok(())
    }

    /// Drops all that is gathered.
    pub(super) fn release(&mut self, mesh: &Mesh) -> Result<()> {
        (self.current, self.just_finished) = (None, None);
        if let Some(unused) = self.prefetched.take() {
            unused.finish(mesh)?;
        }
        Ok(())
    }
}

impl GatheredUnit {
    fn start(op: &'static str, unit: &Arc<Unit>, mesh: &Mesh) -> Result<Self> {
        let mut gathered = Self { unit: Arc::downgrade(unit), axis: unit.axis, variables: Vec::new(), work: None };
        let (mut members, mut inputs, mut transfers) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..unit.variables.len() {
            let Some(member) = unit.member(index)?.filter(|it| it.sharded.mesh() == mesh) else { continue };
            let (Member { sharded, step, .. }, mut local) = (&member, member.sharded.local(op)?);
            let narrow = unit.access.lock().narrow(index, local.dim());
            let narrow = narrow.filter(|_| local.f_kind().is_ok_and(|kind| kind == Kind::Float));
            if let Some(kind) = narrow {
                local = local.f_to_kind(kind)?;
            }
            let (transfer, input) = Transfer::start(&local, step, &sharded.geometry.order(), mesh)?;
            let (stamp, form) =
                (Stamp::of(&sharded.shard.memory), (sharded.geometry.clone(), sharded.shard.sharding.parts.clone()));
            gathered.variables.push(GatheredVariable {
                index,
                stamp,
                form,
                narrow,
                local: Tensor::new(),
                is_read: false,
            });
            members.push(member);
            inputs.push(input);
            transfers.push(transfer);
        }
        if members.is_empty() {
            return Ok(gathered);
        }
        let name_of = |it: &Member| it.sharded.shard.memory.name();
        let name = if let [only] = &members[..] { name_of(only) } else { unit.name };
        let fingerprint = members.iter().fold(Fingerprint::NONE, |so_far, it| so_far.then(it.sharded.fingerprint()));
        let label = mesh.world().recorder().describing(&Label::new(op, name, fingerprint), || match &members[..] {
            [only] => describe_move(name, &inputs[0].0, mesh, &only.step.from, &only.step.to),
            all => Moved::several(all.iter().map(name_of)),
        });
        let is_absent = members.iter().all(|it| it.sharded.shard.sharding.is_absent);
        let work = mesh.group(unit.axis).start(&label, CollectiveKind::AllGather, inputs, is_absent)?;
        gathered.work = Some((work, transfers));
        Ok(gathered)
    }

    fn finish(mut self, mesh: &Mesh) -> Result<Self> {
        let Some((work, transfers)) = self.work.take() else { return Ok(self) };
        let results = mesh.group(self.axis).finish(work)?;
        for ((variable, transfer), flat) in self.variables.iter_mut().zip(transfers).zip(results) {
            variable.local = transfer.end(&flat)?;
        }
        Ok(self)
    }

    fn is_of(&self, unit: &Arc<Unit>) -> bool {
        self.unit.as_ptr() == Arc::as_ptr(unit)
    }

    fn variable(&mut self, unit: &Arc<Unit>, index: usize) -> Option<&mut GatheredVariable> {
        let at = self.variables.binary_search_by_key(&index, |it| it.index).ok().filter(|_| self.is_of(unit))?;
        Some(&mut self.variables[at])
    }
}
