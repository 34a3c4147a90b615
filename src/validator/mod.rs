//! Compares every rule, and every choice that the engine has under it, with plain tch.
//!
//! A sample is a few calls of tch. Each sample is checked from end to end, with its gradients ([`programs`]). The op
//! calls that it makes, backward's included, are recorded, and each is then checked alone, choice by choice and in its
//! in-place and `out=` forms ([`calls`]).
//!
//! Each sample runs on plain tensors and on uneven, empty, strided and `Partial` shards, on the meshes `[2]`, `[3]` and
//! `[2, 2]`. The validator compares values, shapes, strides, dtypes, and gradients of first and second order. Random
//! ops are compared with a mesh of one rank.
//!
//! | Variable | Effect |
//! |---|---|
//! | `VALIDATE_ALL=1` | Every placement of every operand on every mesh, in place of a seeded few. |
//! | `VALIDATE_ONLY=text` | Only the samples whose source contains `text`. |
//! | `VALIDATE_OPS=a,b` | Of the single op calls, only those whose names have one of these prefixes. |
//! | `VALIDATE_SEED=n` | Another seeded few. |
//! | `VALIDATE_CUDA=1` | Runs on the GPU, with the samples of the ops that exist only there. |
//! | `UPDATE_DOCS=1` | Rewrites the list of ops in `docs/ops.md`. |

mod calls;
mod generated;
mod inputs;
mod programs;
mod samples;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::rc::Rc;

use fastrand::Rng;
use once_cell::sync::Lazy;
use tch::Device;

use self::calls::Recorded;
use self::programs::Sample;
use crate::context::{self, Mode};
use crate::dispatch::{self, Inspector, Operands};
use crate::layout::Step;
use crate::ops::{self, How, OpSpec, functional_name, ops_with_rules};
use crate::rules::engine::{Choice, Engine};
use crate::{Launcher, Mesh, Reduce, Rule};

/// Breaks a rule on purpose, to test that the validator notices.
type Mutation = fn(Rule) -> Rule;

/// Which of the engine's choices a call takes.
#[derive(Default)]
enum Policy {
    #[default]
    Cheapest,
    /// The next decision takes the choice of this index.
    Next(usize),
    Random(Rng),
    /// The cheapest choice. Records each op whose choice gathers an operand other than a mask.
    RecordingGathers,
}

/// The validator's settings for the calls on this thread, and what it has observed of them.
#[derive(Default)]
struct State {
    policy: RefCell<Policy>,
    /// The number of choices in the decision that `Policy::Next` applied to.
    offered: Cell<usize>,
    gathering_ops: RefCell<Vec<String>>,
    mutation: Cell<Option<Mutation>>,
    record: RefCell<Option<Vec<Recorded>>>,
}

impl Mode for State {}

fn state() -> Rc<State> {
    if context::current::<State>().is_none() {
        context::replace(Some(Rc::new(State::default())));
    }
    context::current().unwrap()
}

/// Does what the thread's [`State`] says.
struct Validator;

impl Inspector for Validator {
    fn observe(&self, spec: &OpSpec, operands: &Operands) {
        let state = state();
        let mut record = state.record.borrow_mut();
        let covered = spec.is_covered() || matches!(spec.how, How::Decompose);
        if let Some(record) = record.as_mut().filter(|_| covered) {
            record.push(Recorded::of(spec, operands));
        }
    }

    fn rule(&self, rule: Rule) -> Rule {
        match state().mutation.get() {
            Some(mutate) => mutate(rule),
            None => rule,
        }
    }

    fn choose(&self, op: &str, engine: &Engine, cheapest: Choice) -> Choice {
        let state = state();
        let policy = &mut *state.policy.borrow_mut();
        match policy {
            Policy::Cheapest => cheapest,
            Policy::RecordingGathers => {
                let gathers = |(index, step): (usize, Step)| {
                    step.from.parts[step.axis].cut().is_some() && !engine.call.operands[index].mask
                };
                if engine.moves(&cheapest).any(gathers) {
                    state.gathering_ops.borrow_mut().push(op.into());
                }
                cheapest
            }
            Policy::Random(rng) => rng.choice(engine.choices()).unwrap_or(cheapest),
            &mut Policy::Next(index) => {
                let mut choices = engine.choices();
                *policy = Policy::Cheapest;
                state.offered.set(choices.len());
                choices.swap_remove(index)
            }
        }
    }
}

fn set_policy(policy: Policy) {
    context::replace(Some(Rc::new(dispatch::Inspecting(&Validator))));
    dispatch::forget_decisions();
    state().offered.set(0);
    state().policy.replace(policy);
}

fn setting(name: &str) -> Option<String> {
    std::env::var(format!("VALIDATE_{name}")).ok()
}

static EXHAUSTIVE: Lazy<bool> = Lazy::new(|| setting("ALL").is_some());
static DEVICE: Lazy<Device> = Lazy::new(|| if setting("CUDA").is_some() { Device::Cuda(0) } else { Device::Cpu });

fn rng(label: &str) -> Rng {
    Rng::with_seed(rustc_hash::FxBuildHasher.hash_one((label, setting("SEED"))))
}

/// Three ranks leave shards uneven or empty. Two ranks split most dims evenly, so that more cuts survive an op.
fn meshes(rng: &mut Rng) -> Vec<&'static [usize]> {
    if *EXHAUSTIVE { vec![&[2], &[3], &[2, 2]] } else { vec![if rng.u8(..3) == 0 { &[2] } else { &[3] }, &[2, 2]] }
}

fn on_mesh<T: Send>(sizes: &[usize], f: impl Fn(&Mesh) -> anyhow::Result<T> + Sync) -> anyhow::Result<T> {
    dispatch::install()?;
    let axes: Vec<(&str, usize)> = ["x", "y"].into_iter().zip(sizes.iter().copied()).collect();
    // Calls are recorded on one rank. Check mode has nothing to compare there, and turns off the fast path, which would
    // skip the recording.
    let launcher = Launcher::new().cuda(DEVICE.is_cuda()).check(sizes == [1]);
    Ok(launcher.simulate(sizes.iter().product(), |world| f(&world.mesh(&axes)?))?.swap_remove(0))
}

fn samples() -> Vec<Sample> {
    let on_gpu = samples::on_gpu().into_iter().filter(|_| DEVICE.is_cuda()).flat_map(|(_, samples)| samples);
    let all = samples::all().into_iter().chain(generated::all()).chain(on_gpu);
    all.filter(|sample| setting("ONLY").is_none_or(|text| sample.label.contains(&text))).collect()
}

static RECORDED: Lazy<Vec<Recorded>> = Lazy::new(|| samples().iter().flat_map(Sample::record).collect());

fn report(results: impl Iterator<Item = (String, anyhow::Result<usize>)>) {
    let (mut cases, mut runs, mut failures) = (0, 0, 0);
    for (label, result) in results {
        cases += 1;
        match result {
            Ok(count) => runs += count,
            Err(error) => {
                failures += 1;
                println!("FAILED {label}: {}", format!("{error:#}").lines().next().unwrap_or_default());
            }
        }
    }
    println!("{cases} cases, {runs} sharded runs");
    assert!((cases > 0 || setting("ONLY").is_some()) && failures == 0, "{failures} of {cases} cases failed");
}

#[test]
fn every_choice_of_every_call_gives_one_devices_results() {
    let named =
        |call: &Recorded| setting("OPS").is_none_or(|names| names.split(',').any(|it| call.op.name.starts_with(it)));
    report(calls::select(&RECORDED).into_iter().filter(named).map(|call| (call.label(), call.check(None))));
}

#[test]
fn every_sample_gives_one_devices_values_and_gradients() {
    report(samples().iter().filter(|it| !it.is_generated()).map(|sample| (sample.label.clone(), sample.check())));
}

#[test]
fn every_pointwise_and_foreach_op_gives_one_devices_values_and_gradients() {
    report(samples().iter().filter(|it| it.is_generated()).map(|sample| (sample.label.clone(), sample.check())));
}

#[test]
fn samples_stay_sharded_in_the_layouts_that_they_mark() {
    let marked = samples().into_iter().filter(|sample| sample.inputs.contains('@'));
    report(marked.map(|sample| (sample.label.clone(), sample.check_stays_sharded())));
}

#[test]
fn what_one_device_refuses_is_refused() {
    report(samples::refused().iter().map(|sample| (sample.label.clone(), sample.check_refused())));
}

#[test]
fn every_rule_has_a_sample() {
    let mut sampled: BTreeSet<&str> = RECORDED.iter().map(|call| functional_name(&call.op.name)).collect();
    if !DEVICE.is_cuda() {
        let waiting: Vec<&str> = samples::on_gpu().iter().flat_map(|(ops, _)| ops.split_whitespace()).collect();
        println!("not run without VALIDATE_CUDA=1: {waiting:?}");
        sampled.extend(waiting);
    }
    let is_missing = |op: &String| !(sampled.contains(op.as_str()) || DEVICE.is_cuda() && op.contains("_for_cpu"));
    let missing: Vec<String> = ops_with_rules().into_iter().filter(is_missing).collect();
    assert!(missing.is_empty() || setting("ONLY").is_some(), "no sample calls {missing:?}");
}

#[test]
fn rules_that_are_broken_on_purpose_are_caught() {
    let broken: [(&str, Mutation); 5] = [
        ("addmm", |rule| Rule { addend: None, ..rule }),
        ("amax", |rule| rule.combine(Reduce::Sum)),
        ("relu", |rule| rule.linear_in(0)),
        ("tril", |rule| Rule { kernel: None, ..rule }),
        ("flip", |_| Rule::new("* -> *").unwrap()),
    ];
    for (op, mutation) in broken {
        let samples = samples::all().into_iter().filter(|sample| sample.label.contains(&format!(".{op}(")));
        let calls: Vec<Recorded> = samples.flat_map(|it| it.record()).filter(|call| call.op.name == op).collect();
        assert!(calls.iter().all(|call| call.check(None).is_ok()), "{op} fails with its own rule");
        let mut errors = calls.iter().filter_map(|call| call.check(Some(mutation)).err());
        assert!(errors.any(|error| format!("{error:#}").contains("values differ")), "a broken {op} passes");
    }
}

#[test]
fn the_manual_lists_the_ops_of_the_table() {
    const MARK: &str = "<!-- generated -->";
    // The table's own names do not depend on which ops this version of libtorch has.
    let table = ops::builtin();
    let sharding = table
        .entries()
        .filter(|(_, it)| it.rule.is_some() || it.decomposes || it.intercept.is_some() || it.rewrite.is_some());
    let names: BTreeSet<&str> = sharding.map(|(name, _)| name.trim_end_matches(".default")).collect();
    let mut lines = vec![String::new()];
    for name in names {
        if lines.last().unwrap().len() + name.len() > 116 {
            lines.push(String::new());
        }
        *lines.last_mut().unwrap() += &format!(" `{name}`");
    }
    let list: String = lines.iter().map(|line| format!("{}\n", line.trim())).collect();
    let path = "docs/ops.md";
    let page = std::fs::read_to_string(path).unwrap();
    let current = format!("{}{MARK}\n{list}", page.split(MARK).next().unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, current).unwrap();
    }
    assert!(page.lines().eq(current.lines()), "docs/ops.md is stale; run this test with UPDATE_DOCS=1");
}
