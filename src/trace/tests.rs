use std::time::Instant;

use parking_lot::Mutex;
use tch::Tensor;

use super::CollectiveKind::{AllReduce, Barrier};
use super::{Label, Trace, trace};
use crate::{Reduce, World, simulate};

/// Two forward all-reduces, and a fallback with one more in a backward pass on another thread.
fn step(world: &World) -> Trace {
    let mesh = world.mesh(&[("one", 1), ("t\"p", 2)]).unwrap();
    let sum =
        |label: &Label, axis| mesh.group(axis).all_reduce(label, &Tensor::from_slice(&[1f32; 3]), Reduce::Sum).unwrap();
    let backward = || {
        let began = Instant::now();
        sum(&Label { ends_backward: true, ..Label::unchecked("trace_test_op") }, 1);
        world.recorder().fallback("trace_test_op", true, began);
    };
    let (_, trace) = trace(|| {
        for axis in [1, 0, 1] {
            sum(&Label::unchecked("mm"), axis);
        }
        std::thread::scope(|scope| scope.spawn(backward).join().unwrap());
    });
    trace
}

#[test]
fn a_trace_holds_its_own_ranks_events_from_all_threads() {
    for trace in simulate(2, |world| Ok(step(&world))).unwrap() {
        let events: Vec<_> = trace.collectives().iter().map(|c| (c.kind, &*c.op, c.bytes, c.backward)).collect();
        let forward = (AllReduce, "mm", 12, false);
        assert_eq!(events, [forward, forward, (AllReduce, "trace_test_op", 12, true)]);
        let fallbacks: Vec<_> = trace.fallbacks().iter().map(|f| (&*f.op, f.bytes, f.backward)).collect();
        assert_eq!(fallbacks, [("trace_test_op", 12, true)]);
    }
}

#[test]
fn traces_nest_and_survive_a_panic() {
    simulate(2, |world| {
        let (inner, outer) = trace(|| {
            world.barrier().unwrap();
            std::panic::catch_unwind(|| trace(|| std::panic::resume_unwind(Box::new(())))).unwrap_err();
            step(&world)
        });
        assert_eq!(
            (outer.collectives()[0].kind, outer.collectives().len(), inner.collectives().len()),
            (Barrier, 4, 3)
        );
        assert!(trace(|| ()).1.collectives().is_empty());
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_table_adds_up_like_events() {
    let table = simulate(2, |world| Ok(step(&world))).unwrap()[1].to_string();
    let rows: Vec<String> = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let starts = [
        "pass event op axis calls bytes time",
        "forward all_reduce mm t\"p 2 24 ",
        "backward fallback trace_test_op 1 12 ",
        "backward all_reduce trace_test_op t\"p 1 12 ",
        "rank 1: collectives 3 (36 bytes",
    ];
    assert!(rows.len() == 5 && rows.iter().zip(starts).all(|(row, start)| row.starts_with(start)), "{table}");
}

#[test]
fn the_timeline_is_json_in_chromes_trace_format() {
    let (folder, trace) = (tempfile::tempdir().unwrap(), simulate(2, |world| Ok(step(&world))).unwrap().remove(0));
    let path = folder.path().join("a step.json");
    trace.save_timeline(&path).unwrap();
    let timeline: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = &timeline["traceEvents"].as_array().unwrap()[2..];
    let names: Vec<_> = events.iter().map(|event| event["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["all_reduce mm", "all_reduce mm", "fallback trace_test_op", "all_reduce trace_test_op"]);
    assert!(events.iter().all(|event| event["ph"] == "X" && event["ts"].is_number() && event["dur"].is_number()));
    assert_eq!(events[0]["args"]["axis"], "t\"p");
    let error = trace.save_timeline(folder.path().join("missing/step.json")).unwrap_err();
    assert!(error.to_string().contains("missing/step.json"), "{error}");
}

#[test]
fn a_fallback_is_logged_once_for_each_op() {
    struct Log(Mutex<Vec<String>>);
    impl log::Log for Log {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            self.0.lock().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static LOG: Log = Log(Mutex::new(Vec::new()));
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let ops = ["logged_a", "logged_b", "logged_a"];
    simulate(2, |world| Ok(ops.map(|op| world.recorder().fallback(op, false, Instant::now())))).unwrap();
    let lines = LOG.0.lock();
    let logged: Vec<_> = lines.iter().filter(|line| line.starts_with("logged_")).map(|line| &line[..8]).collect();
    assert_eq!(logged, ["logged_a", "logged_b"]);
}
