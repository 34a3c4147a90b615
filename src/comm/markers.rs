//! Checks that stages are at the same point of the program.
//!
//! A stage that is elsewhere may wait for a tensor, and so enters no collective that would show the mismatch. A marker is an empty
//! message where that tensor would come. No trace shows it. A `point` follows a rank's number in the error.

use super::backend::Channel;
use super::call::{CollectiveCall, Detail};
use super::group::Group;
use super::point_to_point::empty;
use super::waits::STAGES_IN_STEP;
use crate::divergence::Mark;
use crate::{Error, Result};

impl Group {
    /// Ends the job unless the previous member is at the same point of its forward passes. The members form a ring, in which
    /// `first` waits for none. The channels must be open.
    pub(crate) fn check_in_step(&self, point: &'static str, first: usize) -> Result<()> {
        self.in_order(Mark::default(), move |group, _| {
            let ring = |from: usize| Channel { from, to: (from + 1) % group.size(), backward: false };
            let channels = || (0..group.size()).map(ring).filter(|it| it.to != first);
            for channel in channels().filter(|it| it.from == group.index) {
                group.send_marker(point, channel)?;
            }
            channels().filter(|it| it.to == group.index).try_for_each(|channel| group.receive_marker(point, channel))
        })
    }

    /// Ends the job unless all members are about to make this read, whatever else one of them waits for.
    pub(crate) fn meet(&self, point: &str) -> Result<()> {
        self.wait_for_checks()?;
        for channel in self.neighbour_channels() {
            self.on_channel(channel, Detail::None, |call| self.cpu.open(call, channel))?;
            if channel.from == self.index {
                self.send_marker(point, channel)?;
            }
        }
        self.any("a read that all ranks must make", false)?;
        let mut incoming = self.neighbour_channels().filter(|it| it.to == self.index);
        incoming.try_for_each(|channel| self.receive_marker(point, channel))
    }

    /// The channels of activations and of gradients to and from the adjacent members, in an order that all members share.
    fn neighbour_channels(&self) -> impl Iterator<Item = Channel> {
        let earlier = self.index.saturating_sub(1)..(self.index + 1).min(self.size() - 1);
        earlier.flat_map(|at| {
            [Channel { from: at, to: at + 1, backward: false }, Channel { from: at + 1, to: at, backward: true }]
        })
    }

    fn send_marker(&self, point: &str, channel: Channel) -> Result<()> {
        self.on_channel(channel, Detail::Vote(point), |call| self.cpu.send(call, channel, &[], &empty()?))
    }

    fn receive_marker(&self, point: &str, channel: Channel) -> Result<()> {
        let is_marker = |call: &CollectiveCall| Ok(self.cpu.receive(call, channel, &empty()?)?.digest == call.digest());
        if self.on_channel(channel, Detail::Vote(point), is_marker)? {
            return Ok(());
        }
        let cause = format!("{point}, but rank {} is at another call; {STAGES_IN_STEP}", self.members[channel.from]);
        Err(self.context.endpoint.fail(Error::Rank { rank: self.context.rank, cause }))
    }
}
