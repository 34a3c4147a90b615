//! Finds the layers that repeat in a graph. They share their placements, so a search needs only two of them.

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

/// The graph without the middle of its longest run of equal layers. Also returns each variable's *representative*, the
/// variable whose placement it takes.
pub(super) fn shortened(full: &Graph) -> (Graph, Vec<usize>) {
    let Run { start, length, period } = longest_run(full);
    let mut representatives = Vec::from_iter(0..full.variables.len());
    for index in start..start + length {
        for (earlier, later) in full.nodes[index].variables().zip(full.nodes[index + period].variables()) {
            representatives[later] = representatives[earlier];
        }
    }
    // Keep the first period and the last whole one. Of 5 layers with 10 calls each, calls `10..40` are dropped.
    let dropped = start + period..start + period * (length / period.max(1)).max(1);
    let moved = |source| match source {
        Source::Result(call, index) if call >= dropped.end => Source::Result(call - dropped.len(), index),
        Source::Result(call, index) if call >= dropped.start => Source::Result(start + (call - start) % period, index),
        other => other,
    };
    let kept = full.nodes.iter().enumerate().filter(|(index, _)| !dropped.contains(index));
    let mut short =
        Graph { nodes: kept.map(|(_, call)| call.clone()).collect(), loss: moved(full.loss), ..full.clone() };
    for source in short.nodes.iter_mut().flat_map(|node| &mut node.call.inputs) {
        *source = moved(*source);
    }
    (short, representatives)
}

fn longest_run(graph: &Graph) -> Run {
    let calls = &graph.nodes;
    let is_matrix = |variable: &usize| graph.variables[*variable].geometry.shape.len() > 1;
    let readers = Vec::from_iter((0..calls.len()).filter(|&it| calls[it].variables().any(|it| is_matrix(&it))));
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
        let mut start = 0;
        for index in 0..calls.len() - period {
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
