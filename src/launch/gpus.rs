//! Gives each rank of a joined job a GPU of its own, however a scheduler has bound GPUs to processes.
//!
//! A GPU's index says nothing about which one it is: under `--gpus-per-task=1` every task has only GPU 0. So ranks publish the
//! UUIDs that they see, and those that see the same ones take them in turn. If ranks 0 and 2 see `[A, B]`, and ranks 1 and 3 see
//! `[C, D]`, then they get A, C, B and D.

use serde::{Deserialize, Serialize};

use super::os;
use crate::fingerprint::hash;
use crate::{Error, Result};

/// What to change if NCCL fails between ranks of one machine that cannot see each other's GPUs.
pub(super) const UNBIND: &str = "Each rank sees only its own GPUs, and NCCL may need to see them all: give srun \
                                 --gpu-bind=none, or --gpus-per-node in place of --gpus-per-task";

/// The GPUs that one rank sees.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct VisibleGpus {
    /// A hash of each one's UUID, in the order of their indices.
    pub identities: Vec<u64>,
    /// The index that `LOCAL_RANK` asks for.
    pub wanted: Option<usize>,
}

impl VisibleGpus {
    /// On `machine`, a GPU that has no UUID is known by its index.
    pub fn of_this_process(machine: &str, wanted: Option<usize>) -> Self {
        let identity = |index| os::gpu_uuid(index).map_or_else(|| hash((machine, index)), hash);
        Self { identities: (0..tch::Cuda::device_count() as usize).map(identity).collect(), wanted }
    }
}

/// Each rank's index among its own GPUs. Every rank must see at least one.
pub(super) fn assign(all: &[&VisibleGpus], may_share: bool) -> Result<Vec<usize>> {
    let (mut indices, mut taken) = (Vec::new(), Vec::new());
    for (rank, own) in all.iter().enumerate() {
        let gpus = own.identities.len();
        let peers = Vec::from_iter((0..all.len()).filter(|&other| all[other].identities == own.identities));
        // A script may set LOCAL_RANK to a task's number on its node, though the task sees only some of the node's GPUs.
        let all_can_choose = peers.iter().all(|&peer| all[peer].wanted.is_some_and(|wanted| wanted < gpus));
        let index = own.wanted.filter(|_| all_can_choose).unwrap_or(peers.partition_point(|&peer| peer < rank) % gpus);
        if let Some(owner) = taken.iter().position(|&gpu| gpu == own.identities[index]).filter(|_| !may_share) {
            let remedy = "start one process for each GPU and give srun --gpu-bind=none, or set TCH_DTENSOR_SHARE_GPU=1";
            let cause = format!("needs its own GPU, but sees {gpus} and would share one with rank {owner}; {remedy}");
            return Err(Error::Rank { rank, cause });
        }
        taken.push(own.identities[index]);
        indices.push(index);
    }
    Ok(indices)
}

#[test]
fn ranks_that_see_the_same_gpus_take_them_in_turn() {
    let assigned = |seen: &[&[u64]], wanted: Option<&[usize]>, may_share| {
        let visible = |(rank, seen): (usize, &&[u64])| VisibleGpus {
            identities: seen.to_vec(),
            wanted: wanted.map(|wanted| wanted[rank]),
        };
        let all = Vec::from_iter(seen.iter().enumerate().map(visible));
        assign(&Vec::from_iter(&all), may_share).map_err(|error| error.to_string())
    };
    let cyclic: [&[u64]; 4] = [&[1, 2], &[3, 4], &[1, 2], &[3, 4]];
    for wanted in [None, Some(&[0, 1, 2, 3][..])] {
        assert_eq!(assigned(&cyclic, wanted, false), Ok(vec![0, 0, 1, 1]));
        assert_eq!(assigned(&[&[1], &[2], &[3], &[4]], wanted, false), Ok(vec![0; 4]));
    }
    assert_eq!(assigned(&[&[1, 2, 3], &[1, 2, 3]], Some(&[2, 0]), false), Ok(vec![2, 0]));
    let too_few: [&[u64]; 3] = [&[1, 2]; 3];
    assert_eq!(assigned(&too_few, None, true), Ok(vec![0, 1, 0]));
    assert!(assigned(&too_few, None, false).is_err_and(|it| it.starts_with("rank 2 needs its own GPU")));
}
