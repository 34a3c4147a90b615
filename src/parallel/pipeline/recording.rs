//! The calls that a micro-batch's closure has made on the stages after the first chunk, which run in later passes.
//!
//! Megatron's order begins the next micro-batch before this one's second chunk, and the closure cannot be stopped halfway. So it
//! runs to its end, and gets [lazy](super::lazy) results from those calls.

use tch::Tensor;

use super::lazy::Lazy;
use super::send::send;
use crate::ffi::{self, Value};
use crate::fingerprint::checksum;
use crate::graph::CallModes;
use crate::layout::{Owner, Part};
use crate::mesh::Stream;
use crate::parallel::recompute::{self, Regions};
use crate::tensor::{RecordedCall, Sharded, flatten};
use crate::{Error, Result, World};

pub(super) struct Call {
    pub recorded: RecordedCall<Tensor>,
    pub stage: usize,
    /// The lazy tensors, each with its index among the flattened results.
    pub results: Vec<(usize, Tensor)>,
    pub modes: CallModes,
    /// The number of the `recompute` scope that it was in.
    pub scope: Option<u64>,
    /// Where the random stream stood, and how many keys the call takes.
    pub draws: (Stream, u64),
    /// Each operand that was plain, with its [`sign_of_writes`]. The closure makes no op for a write by another thread or through a pointer.
    pub plain: Vec<(Tensor, u64)>,
}

/// A number that a write to a plain tensor changes. A hash of a GPU's elements would make the host wait, so there it is the version.
pub(super) fn sign_of_writes(plain: &Tensor) -> u64 {
    if plain.device().is_cuda() { ffi::version(plain) as u64 } else { checksum(plain) }
}

impl Call {
    fn make(self, world: &World) -> Result<()> {
        if ffi::unobserved(|| self.plain.iter().any(|(tensor, then)| sign_of_writes(tensor) != *then)) {
            let reason = "a plain operand was written by another thread or through a pointer, before an interleaved stage had read it";
            return Err(Error::refused(self.recorded.callee.name(), reason, "Give the call a copy() of it"));
        }
        let (position, draws) = self.draws;
        let (results, drawn) = world.with_stream(position, || {
            let results = self.modes.run(|| self.recorded.replay(|tensor| Ok(tensor.into())));
            (results, world.stream().lock().offset - position.offset)
        });
        let mut results = flatten(&results?);
        if drawn != draws {
            let reason = format!("it has drawn {drawn} times from the random stream, and was to draw {draws} times");
            return Err(Error::refused(self.recorded.callee.name(), reason, "Give each rank one stage"));
        }
        let fill =
            |(index, lazy): &(usize, Tensor)| Lazy::fill(lazy, std::mem::replace(&mut results[*index], Value::none()));
        ffi::unobserved(|| self.results.iter().try_for_each(fill))
    }
}

#[derive(Default)]
pub(super) struct Recording {
    /// By chunk, in the closure's order. A call depends on none of a later chunk.
    chunks: Vec<Vec<Call>>,
    /// What later ranks have sent ahead to this one: the chunk, the call and the operand.
    incoming: Vec<(usize, usize, usize)>,
}

impl Recording {
    /// How many chunks the micro-batch has.
    pub(super) fn chunks(&self) -> usize {
        self.chunks.len().max(1)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chunks.iter().all(Vec::is_empty)
    }

    pub(super) fn push(&mut self, chunk: usize, call: Call) {
        self.chunks.resize_with(self.chunks.len().max(chunk + 1), Vec::new);
        self.chunks[chunk].push(call);
    }

    pub(super) fn take(&mut self, chunk: usize) -> Vec<Call> {
        self.chunks.get_mut(chunk).map(std::mem::take).unwrap_or_default()
    }

    /// Sends the operands that go to an earlier rank in this chunk, as the last rank's result goes to the first. Call it when the
    /// chunk before has ended. A receiver is ahead of its sender then, so it takes them only in [`receive`](Self::receive).
    pub(super) fn send_ahead(&mut self, chunk: usize, axis: usize) -> Result<()> {
        for (index, call) in self.chunks.get_mut(chunk).into_iter().flatten().enumerate() {
            for operand in 0..call.recorded.inputs.len() {
                let tensor = &call.recorded.inputs[operand];
                let Some(source) = ffi::Info::of(tensor).and_then(|it| Sharded::from_info(&it)) else { continue };
                let (mesh, owner) = (source.mesh(), source.layout().parts.get(axis).and_then(|it| it.owner()));
                let Some(owner) = owner.filter(|it| it.is_stage) else { continue };
                let receiver = call.stage % mesh.sizes()[axis];
                if owner.member <= receiver {
                    continue;
                }
                // Otherwise a reader could reduce it before the receiver looks at its layout.
                source.reduce(call.recorded.callee.name())?;
                if mesh.coords()[axis] == receiver {
                    self.incoming.push((chunk, index, operand));
                } else {
                    bring(call, operand, axis)?;
                }
            }
        }
        Ok(())
    }

    /// Receives what has been sent ahead.
    pub(super) fn receive(&mut self, axis: usize) -> Result<()> {
        for (chunk, index, operand) in std::mem::take(&mut self.incoming) {
            bring(&mut self.chunks[chunk][index], operand, axis)?;
        }
        Ok(())
    }
}

/// Replaces an operand with its copy on the call's stage.
fn bring(call: &mut Call, operand: usize, axis: usize) -> Result<()> {
    let (op, tensor) = (call.recorded.callee.name(), &mut call.recorded.inputs[operand]);
    let source = Sharded::of(tensor)?.expect("it has a stage");
    let there = Part::At(Owner::of_stage(call.stage, source.mesh().sizes()[axis]));
    let target = source.layout().map(|other, part| if other == axis { there } else { part });
    *tensor = call.modes.run(|| send(op, tensor, &source, &target))?;
    Ok(())
}

/// Makes the calls in order, and drops each at once, so that its operands live no longer than the closure would have kept them.
pub(super) fn make_all(calls: Vec<Call>, world: &World) -> Result<()> {
    let mut calls = calls.into_iter().peekable();
    while let Some(scope) = calls.peek().map(|it| it.scope) {
        let mut make =
            || std::iter::from_fn(|| calls.next_if(|it| it.scope == scope)).try_for_each(|it| it.make(world));
        let mut make_in_scope = || if scope.is_some() { recompute::scope(&mut make) } else { make() };
        match recompute::current_scope() {
            open if open == scope => make(),
            None => make_in_scope(),
            // A turn has interrupted a later scope.
            Some(_) => Regions::default().enter(|| make_in_scope().map(|()| recompute::end_layer())),
        }?;
    }
    Ok(())
}
