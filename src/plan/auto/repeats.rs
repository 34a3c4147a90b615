//! Finds the layers that repeat in a graph. They share their placements, so a search needs only two of them.

use std::ops::Range;

use crate::graph::{Graph, Node, Source};

/// For each call, how many similar later calls are tried as its counterpart in the next layer.
const LIKE_CALLS: usize = 12;

/// Each of the `length` calls from `start` is like the one `period` later.
#[derive(Clone, Copy, Default)]
struct Run {
    start: usize,
    length: usize,
    period: usize,
}

/// The graph without the middle of each run of equal layers, as an encoder's and a decoder's. Also returns each variable's
/// *representative*, the variable whose placement it takes.
pub(super) fn shortened(full: &Graph) -> (Graph, Vec<usize>) {
    let runs = runs(full, 0..full.nodes.len());
    let mut representatives = Vec::from_iter(0..full.variables.len());
    for &Run { start, length, period } in &runs {
        for index in start..start + length {
            for (earlier, later) in full.nodes[index].variables().zip(full.nodes[index + period].variables()) {
                representatives[later] = representatives[earlier];
            }
        }
    }
    let mut short = full.clone();
    for &run in runs.iter().rev() {
        drop_middle(&mut short, run);
    }
    (short, representatives)
}

/// Keeps the first period and the last whole one. Of 5 layers with 10 calls each, calls `10..40` are dropped.
fn drop_middle(graph: &mut Graph, Run { start, length, period }: Run) {
    let dropped = start + period..start + period * (length / period).max(1);
    graph.nodes.drain(dropped.clone());
    for source in graph.nodes.iter_mut().flat_map(|node| &mut node.call.inputs).chain([&mut graph.loss]) {
        match source {
            Source::Result(call, _) if *call >= dropped.end => *call -= dropped.len(),
            Source::Result(call, _) if *call >= dropped.start => *call = start + (*call - start) % period,
            _ => {}
        }
    }
}

/// The longest run among these calls, and those before and after it that have a middle to drop, in their order.
fn runs(graph: &Graph, among: Range<usize>) -> Vec<Run> {
    let run @ Run { start, length, period } = longest_run(graph, among.clone());
    if length == 0 {
        return Vec::new();
    }
    let long_runs = |among| Vec::from_iter(runs(graph, among).into_iter().filter(|it| it.length >= 2 * it.period));
    [long_runs(among.start..start), vec![run], long_runs(start + length + period..among.end)].concat()
}

fn longest_run(graph: &Graph, among: Range<usize>) -> Run {
    let calls = &graph.nodes;
    let is_matrix = |variable: &usize| graph.variables[*variable].geometry.shape.len() > 1;
    let readers = Vec::from_iter(among.clone().filter(|&it| calls[it].variables().any(|it| is_matrix(&it))));
    let mut periods = Vec::new();
    for (position, &first) in readers.iter().enumerate() {
        // A layer has two matrices at least, so that one can be split by its outputs and the next by its inputs.
        let later = readers.iter().skip(position + 2).map(|later| later - first);
        periods.extend(later.filter(|&period| is_repeated(graph, first, period)).take(LIKE_CALLS));
    }
    periods.sort_unstable();
    periods.dedup();
    let mut best = Run::default();
    for period in periods {
        let mut start = among.start;
        for index in among.start..among.end - period {
            if !is_repeated(graph, index, period) {
                start = index + 1;
            } else if index + 1 - start > best.length && 2 * (index + 1 - start) > period {
                best = Run { start, length: index + 1 - start, period };
            }
        }
    }
    best
}

/// True if the call at `index` and the call `period` later have the same op and shapes, and read corresponding tensors.
fn is_repeated(Graph { nodes: calls, variables, inputs, .. }: &Graph, index: usize, period: usize) -> bool {
    let (first, second): (&Node, &Node) = (&calls[index], &calls[index + period]);
    let are_alike = |a: Source, b: Source| match (a, b) {
        (Source::Variable(a), Source::Variable(b)) => variables[a].geometry == variables[b].geometry,
        (Source::Input(a), Source::Input(b)) => inputs[a].meta.geometry == inputs[b].meta.geometry,
        (Source::Result(a, first), Source::Result(b, second)) => first == second && (a == b || a + period == b),
        _ => false,
    };
    let (a, b) = (&first.call, &second.call);
    (a.callee.name(), &first.shapes, a.inputs.len()) == (b.callee.name(), &second.shapes, b.inputs.len())
        && a.inputs.iter().zip(&b.inputs).all(|(a, b)| are_alike(*a, *b))
}
