//! The cuts of a tensor on its mesh.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Mesh;
use crate::layout::{Axes, Cut, Layout, Part, Parts};

/// The most shardings whose ids a thread remembers. One that it has forgotten gets a new id.
const MOST_IDS: usize = 4096;

type Key = SmallVec<[i64; 10]>;

/// How a tensor is cut and held on a mesh. Tensors share one, and it never changes.
#[derive(Debug)]
pub(crate) struct Sharding {
    pub mesh: Mesh,
    /// Never `Partial`: pending reductions belong to the [`Buffer`](super::Buffer).
    pub parts: Parts,
    /// The axes whose cuts only save memory. The engine gathers along them sooner than move any other operand.
    pub fsdp_axes: Axes,
    /// Stands for all of the above in cache keys: shardings with one id are equal, and equal ones mostly have one id.
    pub id: i64,
    /// No axis has a cut or an owner, not even an axis of one rank.
    pub uncut: bool,
    /// No axis of several ranks has either.
    pub unsplit: bool,
    /// Some axis of several ranks has an owner.
    pub has_owner: bool,
    /// Some owner is another rank.
    pub is_absent: bool,
}

impl Sharding {
    pub(crate) fn new(mesh: &Mesh, layout: &Layout, fsdp_axes: Axes) -> Arc<Self> {
        let parts = layout.reduced().parts;
        let cuts = || parts.iter().enumerate().filter_map(|(axis, part)| Some((axis, part.cut()?)));
        let fsdp_axes = cuts().map(|(axis, _)| axis).filter(|&axis| fsdp_axes.contains(axis)).collect::<Axes>();
        let mut key =
            SmallVec::from_slice(&[mesh.id() as i64, i64::from(fsdp_axes.bits()) << 8 | cuts().count() as i64]);
        let shares = |cut: Cut| cut.shares.iter().fold(0, |bits, &share| bits << 16 | i64::from(share));
        key.extend(cuts().flat_map(|(axis, cut)| [(cut.dim << 8 | axis) as i64, cut.outer, cut.extent, shares(cut)]));
        let owners = parts.iter().enumerate().filter_map(|(axis, part)| Some((axis, part.owner()?)));
        key.extend(
            owners.map(|(axis, it)| (it.chunk << 40 | it.member << 9 | usize::from(it.is_stage) << 8 | axis) as i64),
        );
        Arc::new(Self {
            mesh: mesh.clone(),
            fsdp_axes,
            id: id_of(key),
            uncut: parts.iter().all(|part| *part == Part::Replicate),
            unsplit: !layout.is_distributed(),
            has_owner: layout.owners().next().is_some(),
            is_absent: layout.is_absent(mesh.coords()),
            parts,
        })
    }
}

fn id_of(key: Key) -> i64 {
    static NEXT: AtomicI64 = AtomicI64::new(0);
    thread_local!(static IDS: RefCell<FxHashMap<Key, i64>> = RefCell::default());
    IDS.with_borrow_mut(|ids| {
        if ids.len() >= MOST_IDS {
            ids.clear();
        }
        *ids.entry(key).or_insert_with(|| NEXT.fetch_add(1, Relaxed))
    })
}
