//! A finished trace, and its forms as a table and as a timeline.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::events::{Collective, Fallback, Pass};
use crate::{Error, Result};

/// What one rank did inside [`trace`](crate::trace()). `Display` prints it as a table.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub(super) rank: usize,
    pub(super) time: Duration,
    pub(super) collectives: Vec<Collective>,
    pub(super) fallbacks: Vec<Fallback>,
    pub(super) passes: Vec<Pass>,
}

impl Trace {
    /// The collectives, in order. Those along an axis of size 1 move nothing and are left out.
    pub fn collectives(&self) -> &[Collective] {
        &self.collectives
    }

    /// The ops that had no rule and ran on gathered inputs, in order.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    fn events(&self) -> Vec<Event> {
        let labels = |backward, what: &str, op: &str, axis: &str, moved: &str| {
            [if backward { "backward" } else { "forward" }, what, op, axis, moved].map(String::from)
        };
        let fallbacks = self.fallbacks.iter().map(|event| Event {
            labels: labels(event.backward, "fallback", &event.op, "", ""),
            bytes: event.bytes,
            start: event.start,
            time: event.time,
            waited: event.time,
            last_wait: None,
        });
        let collectives = self.collectives.iter().map(|event| Event {
            labels: labels(event.backward, &event.kind.to_string(), &event.op, &event.axis, &moved(event)),
            bytes: event.bytes,
            start: event.start,
            time: event.time,
            waited: event.waited,
            last_wait: event.last_wait,
        });
        let mut events: Vec<_> = fallbacks.chain(collectives).collect();
        events.sort_by_key(|event| event.start);
        events
    }

    /// Writes this rank's timeline in Chrome's trace format, which <https://ui.perfetto.dev> opens.
    ///
    /// Collectives that overlap computation have a track for each kind. The rank's own track shows when it waited for them.
    /// Every stage of a pipeline has a track too, with its passes.
    pub fn save_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let rank = self.rank;
        let mut tracks = Vec::new();
        let mut timeline = vec![
            json!({"ph": "M", "pid": rank, "name": "process_name", "args": {"name": format!("rank {rank}")}}),
            json!({"ph": "X", "pid": rank, "tid": rank, "name": "trace", "ts": 0, "dur": micros(self.time)}),
        ];
        for Event { labels: [pass, what, op, axis, moved], bytes, start, time, waited, last_wait } in self.events() {
            let slice = |track: usize, name: &str, start: Duration, time: Duration| {
                json!({
                    "ph": "X", "pid": rank, "tid": track, "name": name.trim_end(), "cat": pass,
                    "ts": micros(start), "dur": micros(time), "args": {"op": op, "axis": axis, "bytes": bytes, "moved": moved},
                })
            };
            let Some(last_wait) = last_wait else {
                timeline.push(slice(rank, &format!("{what} {op}"), start, time));
                continue;
            };
            if !tracks.contains(&what) {
                tracks.push(what.clone());
                let track = rank + tracks.len();
                let name = format!("{what} in the background");
                timeline
                    .push(json!({"ph": "M", "pid": rank, "tid": track, "name": "thread_name", "args": {"name": name}}));
            }
            let track = rank + 1 + tracks.iter().take_while(|it| **it != what).count();
            timeline.extend([
                slice(track, &format!("{what} {op}"), start, time),
                slice(rank, &format!("start {what}"), start, waited - last_wait),
                slice(rank, &format!("wait for {what}"), start + time - last_wait, last_wait),
            ]);
        }
        for stage in BTreeSet::from_iter(self.passes.iter().map(|pass| pass.stage)) {
            let (track, name) = (rank + 1 + tracks.len() + stage, format!("stage {stage}"));
            timeline.push(json!({"ph": "M", "pid": rank, "tid": track, "name": "thread_name", "args": {"name": name}}));
            for Pass { micro_batch, backward, start, time, .. } in self.passes.iter().filter(|it| it.stage == stage) {
                let direction = if *backward { "backward" } else { "forward" };
                timeline.push(json!({
                    "ph": "X", "pid": rank, "tid": track, "name": format!("{direction} {micro_batch}"), "cat": direction,
                    "ts": micros(*start), "dur": micros(*time), "args": {"stage": stage, "micro_batch": micro_batch},
                }));
            }
        }
        let path = path.as_ref();
        std::fs::write(path, json!({"traceEvents": timeline}).to_string())
            .map_err(|error| Error::File { path: path.into(), problem: error.to_string() })
    }
}

/// A collective or a fallback.
struct Event {
    /// The pass, the kind of event, the op, the axis and what moved.
    labels: [String; 5],
    bytes: usize,
    start: Duration,
    time: Duration,
    waited: Duration,
    last_wait: Option<Duration>,
}

/// As in `up.weight: f32[8@dp, 4] -> f32[8, 4]`.
fn moved(event: &Collective) -> String {
    let layouts = event.layouts.as_ref().map(|(before, after)| format!("{before} -> {after}"));
    event.variable.iter().cloned().chain(layouts).collect::<Vec<_>>().join(": ")
}

/// One row for each pass, kind of event, op, axis and move, in order of first appearance. A row's time is how long the
/// rank was blocked.
impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut totals: Vec<([String; 5], usize, usize, Duration)> = Vec::new();
        for Event { labels, bytes, waited, .. } in self.events() {
            match totals.iter_mut().find(|row| row.0 == labels) {
                Some(row) => (row.1, row.2, row.3) = (row.1 + 1, row.2 + bytes, row.3 + waited),
                None => totals.push((labels, 1, bytes, waited)),
            }
        }
        let mut rows = vec![["pass", "event", "op", "axis", "calls", "bytes", "time", "moved"].map(String::from)];
        rows.extend(totals.into_iter().map(|([pass, what, op, axis, moved], calls, bytes, time)| {
            [pass, what, op, axis, calls.to_string(), bytes.to_string(), format!("{time:.1?}"), moved]
        }));
        let widths: [usize; 8] =
            std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).fold(0, usize::max));
        for row in &rows {
            let cells = row.iter().zip(widths).enumerate();
            let cells = cells
                .map(|(i, (cell, w))| if (4..7).contains(&i) { format!("{cell:>w$}") } else { format!("{cell:w$}") });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        let bytes: usize = self.collectives.iter().map(|event| event.bytes).sum();
        let time: Duration = self.collectives.iter().map(|event| event.waited).sum();
        let (rank, collectives, fallbacks) = (self.rank, self.collectives.len(), self.fallbacks.len());
        write!(f, "rank {rank}: collectives {collectives} ({bytes} bytes, {time:.1?} of {:.1?}), ", self.time)?;
        write!(f, "fallbacks {fallbacks}")
    }
}
