//! What the GPU is asked to do, as the emulator records it.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tch::nn::{self, RNN, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::Placement::{Partial, Replicate, Shard};
use tch_dtensor::optim::{AdamW, Muon, Optimizer, Sgd};
use tch_dtensor::{
    DTensor, LossOptions, Plan, Reduce, autocast, deferred, linear_cross_entropy, mixture_of_linear_experts, no_gather,
    trace,
};

use crate::attention::{CUDNN, Case, EFFICIENT, FLASH, LONG};
use crate::support::{GPU, assert_near, exact, of_emulator, on_gpus, on_mesh, values};
use crate::training::{FAMILIES, training};

/// Lines such as `kernel mm [4, 8]`, `wait copy_`, `upload 256` and `nccl all_reduce`.
struct Journal(String);

impl Journal {
    /// What this thread's GPU does during `f`.
    fn of<T>(f: impl FnOnce() -> T) -> (T, Self) {
        #[allow(unsafe_code)]
        // SAFETY: the emulator defines both functions with these types, and the text lasts until the next call.
        unsafe {
            let [begin, end] = [c"emulated_begin_journal", c"emulated_end_journal"].map(of_emulator);
            std::mem::transmute::<*mut libc::c_void, extern "C" fn()>(begin)();
            let value = f();
            let text = std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> *const c_char>(end)();
            (value, Self(CStr::from_ptr(text).to_string_lossy().into()))
        }
    }

    /// The rest of each line that begins so.
    fn after(&self, start: &str) -> Vec<&str> {
        self.0.lines().filter_map(|line| line.strip_prefix(start)).collect()
    }

    /// The sum of the numbers in such lines.
    fn total(&self, start: &str) -> usize {
        self.after(start).iter().map(|it| it.parse::<usize>().unwrap()).sum()
    }
}

/// What the crate has logged on this thread during `f`: each wait for another rank, the network or the store.
fn host_waits<T>(f: impl FnOnce() -> T) -> (T, Vec<String>) {
    thread_local!(static LINES: RefCell<Vec<String>> = RefCell::default());
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            LINES.with_borrow_mut(|lines| lines.push(record.args().to_string()));
        }
        fn flush(&self) {}
    }
    let _ = log::set_logger(&Logger);
    log::set_max_level(log::LevelFilter::Trace);
    LINES.take();
    let value = f();
    (value, LINES.take().into_iter().filter(|line| line.starts_with("the host waits")).collect())
}

#[test]
fn each_attention_kernel_gets_only_its_ranks_rows_and_heads() {
    let grouped = |case| Case { groups: 2, ..case };
    let cases = [FLASH, grouped(FLASH), EFFICIENT, grouped(EFFICIENT), CUDNN, grouped(CUDNN)];
    for (case, kernel) in cases.into_iter().zip(["flash", "flash", "efficient", "efficient", "cudnn", "cudnn"]) {
        let journal = on_mesh([3, 2], |mesh| Ok(Journal::of(|| case.attend_on(mesh).unwrap()).1));
        let shard = format!("[1, 2, 15, {}]", case.width);
        for name in [format!("kernel {kernel} "), format!("kernel {kernel}_backward ")] {
            // Its shapes may first be learnt from a probe, which is no larger.
            let calls = journal.after(&name);
            assert!(calls.last() == Some(&&*shard) && !calls.iter().any(|it| it.starts_with("[3, 4")), "{calls:?}");
        }
    }
}

#[test]
fn long_sequences_with_dropout_keep_the_fused_kernel() {
    let journal = on_mesh([1, 2], |mesh| Ok(Journal::of(|| LONG.attend_on(mesh).unwrap()).1));
    assert_eq!(journal.after("kernel flash "), ["[1, 1, 1024, 8]"; 2]);
    assert_eq!(journal.after("kernel flash_backward ").len(), 2);
}

#[test]
fn a_warm_step_never_waits_and_uploads_only_its_tokens() {
    let job = on_gpus().launch(4, |world| {
        let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
        for json in FAMILIES {
            for (fsdp, kind) in
                [Kind::Float, Kind::Half, Kind::BFloat16].into_iter().flat_map(|it| [(false, it), (true, it)])
            {
                let mut step = training(json, &mesh, fsdp, kind)?;
                let _ = (step()?, step()?);
                let (loss, journal) = Journal::of(&mut step);
                let (waits, uploads) = (journal.after("wait "), journal.after("upload "));
                ensure!(waits.is_empty() && uploads == ["128"; 2], "{json} {fsdp} {kind:?}: {waits:?} {uploads:?}");
                // The divergence check copies plain operands to the host, in the background.
                let downloaded = journal.total("download ");
                ensure!(downloaded < 16 << 10, "{json} {fsdp} {kind:?}: {downloaded} bytes go to the host");
                ensure!(journal.after("kernel _fused_adamw_ ").len() == 1 && loss?.isfinite().int64_value(&[]) == 1);
            }
        }
        Ok(())
    });
    job.unwrap();
}

/// With c10d forced, the ranks' hosts talk as those of a cluster do.
#[test]
fn between_hosts_a_warm_step_waits_for_no_rank_and_no_round_trip() {
    let job = on_gpus().force_c10d(true).launch(4, |world| {
        for fsdp in [false, true] {
            let mut step = training(FAMILIES[1], &world.mesh(&[("dp", 2), ("tp", 2)])?, fsdp, Kind::Float)?;
            let (_, cold) = host_waits(|| (0..30).try_for_each(|_| step().map(drop)));
            ensure!(fsdp || cold.iter().any(|it| it.contains("network")), "the log shows nothing");
            // Variables are also compared through the store after 32 updates.
            let ((losses, journal), waits) = host_waits(|| Journal::of(|| [step(), step(), step(), step()]));
            ensure!(waits.is_empty() && journal.after("wait ").is_empty(), "{waits:?}");
            let [.., last] = losses;
            let (loss, waits) = host_waits(|| last.unwrap().double_value(&[]));
            ensure!(loss.is_finite() && waits == ["the host waits until the ranks have been compared"], "{waits:?}");
        }
        Ok(())
    });
    job.unwrap();
}

#[test]
fn stages_send_on_nccl_and_wait_only_for_their_losses() {
    let job = on_gpus().force_c10d(true).launch(4, |world| {
        let (mesh, mut vs) = (world.mesh(&[("pp", 4)])?, VarStore::new(world.device()));
        let plain = Vec::from_iter((0..4).map(|layer| values(layer, &[8, 8]).set_requires_grad(true)));
        let weights = Vec::from_iter((0..4).map(|layer| vs.root().var_copy(&format!("w{layer}"), &plain[layer])));
        Plan::new("pp").stages(&["w0", "w1", "w2", "w3"]).apply(&mut vs, &mesh)?;
        let loss =
            |weights: &[Tensor], x: &Tensor| weights.iter().fold(x.shallow_clone(), |x, w| x.mm(w).sin()).sum(None);
        let batches = Vec::from_iter((0..6).map(|index| values(index, &[3, 8]).to(world.device())));
        let step =
            |count| host_waits(|| Journal::of(|| mesh.pipeline("pp", count, |index| loss(&weights, &batches[index]))));
        let [_, ((_, few), few_waits), ((losses, many), many_waits)] = [2, 2, 6].map(step);
        ensure!(many.after("nccl broadcast").len() >= 6 * 3, "{}", many.0);
        ensure!(many.after("wait ") == few.after("wait ") && many_waits.len() == few_waits.len(), "{many_waits:?}");
        for (index, count) in [3, 3, 1, 1, 1, 1].into_iter().enumerate() {
            (loss(&plain, &values(index, &[3, 8])) * count).backward();
        }
        ensure!(losses?.len() == 6);
        weights
            .iter()
            .zip(&plain)
            .for_each(|(ours, plain)| assert_near(&ours.grad(), &plain.grad(), 1e-4, "a gradient"));
        Ok(())
    });
    job.unwrap();
}

#[test]
fn a_unit_is_packed_and_unpacked_in_two_kernels_each_way() {
    let job = on_gpus().launch(2, |world| {
        let (mesh, mut vs) = (world.mesh(&[("dp", 2)])?, VarStore::new(world.device()));
        let weights = Vec::from_iter(
            (0..12).map(|it| (vs.root() / "layer" / 0).var_copy(&format!("w{it}x"), &values(it, &[8, 8]))),
        );
        Plan::new("dp").fully_shard("*").layers("layer.*").apply(&mut vs, &mesh)?;
        let x = mesh.shard_batch(&values(0, &[4, 8]), "dp")?.to(world.device());
        let (_, journal) = Journal::of(|| weights.iter().fold(x, |x, w| x.mm(w)).square().sum(None).backward());
        let count = |start| journal.after(start).len();
        ensure!(count("nccl all_gather") >= 1 && count("nccl reduce_scatter") == 1, "{}", journal.0);
        let moves = count("nccl all_gather") + 1;
        ensure!(count("kernel cat ") == moves && count("kernel split_with_sizes_copy ") == moves, "{}", journal.0);
        ensure!(
            !journal.after("kernel copy_ ").iter().any(|shape| ["[2, 128]", "[128]"].contains(shape)),
            "{}",
            journal.0
        );
        Ok(())
    });
    job.unwrap();
}

#[test]
fn the_loss_moves_18_bytes_for_each_bf16_logit() {
    let shape = [8, 40_000];
    let (plain, target) =
        (values(0, &shape).to_kind(Kind::BFloat16) * 9, Tensor::arange(8, (Kind::Int64, Device::Cpu)) * 4999);
    let loss =
        |logits: &Tensor, target: &Tensor| logits.cross_entropy_loss::<Tensor>(target, None, Reduction::Sum, -100, 0.0);
    let expected = plain.to_kind(Kind::Double).set_requires_grad(true);
    loss(&expected, &target).backward();
    let (plain, target) = (Mutex::new(plain), Mutex::new(target));
    let (moved, gradient) = on_mesh([1, 2], |mesh| {
        let [plain, target] = [&plain, &target].map(|it| it.lock().to(GPU));
        let logits = plain.distribute(mesh, &[Replicate, Shard(1)])?.set_requires_grad(true);
        let (_, journal) = Journal::of(|| loss(&logits, &target).backward());
        Ok((journal.total("bytes "), exact(&logits.grad())))
    });
    assert_eq!(moved / (8 * 20_000), 18);
    assert_near(&gradient, &expected.grad(), 4e-3, "the gradient");
}

#[test]
fn rms_norm_is_one_kernel_each_way_unless_its_dim_is_split() {
    let plain = [values(0, &[6, 8]), values(1, &[8])].map(|it| it.set_requires_grad(true));
    plain[0].rms_norm([8], Some(&plain[1]), 1e-5).sin().sum(None).backward();
    let (plain, expected) =
        (Mutex::new(plain.each_ref().map(Tensor::detach)), Mutex::new(plain.each_ref().map(Tensor::grad)));
    for (dim, kernels) in [(0, 1), (1, 0)] {
        on_mesh([1, 2], |mesh| {
            let [x, weight] = plain.lock().each_ref().map(|it| it.to(GPU));
            let x = x.distribute(mesh, &[Replicate, Shard(dim)])?.set_requires_grad(true);
            let weight = weight.distribute(mesh, &[Replicate; 2])?.set_requires_grad(true);
            let pass = || x.rms_norm([8], Some(&weight), 1e-5).sin().sum(None).backward();
            let (_, journal) = Journal::of(|| if dim == 0 { no_gather(pass) } else { pass() });
            for name in ["kernel rms_norm [3, 8]", "kernel rms_norm_backward [3, 8]"] {
                ensure!(
                    journal.after(name).len() == kernels && journal.after("kernel rms_norm [6").is_empty(),
                    "{}",
                    journal.0
                );
            }
            let found = [x, weight].map(|it| exact(&it.grad()));
            found
                .iter()
                .zip(&*expected.lock())
                .for_each(|(found, expected)| assert_near(found, expected, 1e-5, "a gradient"));
            Ok(())
        });
    }
}

#[test]
fn a_ranks_experts_share_one_product_for_each_layer() {
    let chosen = || Tensor::arange(24, (Kind::Int64, Device::Cpu)).square().remainder(7).view([12, 2]);
    let operands = || [values(0, &[12, 8]), values(1, &[8, 16, 8]), values(2, &[8, 8, 16])];
    let expected = operands().map(|it| it.set_requires_grad(true));
    let of_choice = |stack: &Tensor| stack.index_select(0, &chosen().flatten(0, 1));
    let hidden = of_choice(&expected[1]).bmm(&expected[0].repeat_interleave_self_int(2, 0, None).unsqueeze(2));
    of_choice(&expected[2])
        .bmm(&hidden.tanh())
        .view([12, 2, 8])
        .sum_dim_intlist(1, false, None)
        .square()
        .sum(None)
        .backward();
    let (journal, gradients) = on_mesh([2, 1], |mesh| {
        let all =
            operands().map(|it| it.to(GPU).distribute(mesh, &[Shard(0), Replicate]).unwrap().set_requires_grad(true));
        let chosen = mesh.shard_batch(&chosen(), "dp")?.to(GPU);
        let gates = chosen.ones_like().to_kind(Kind::Float);
        let mix = || {
            mixture_of_linear_experts(&all[0], &chosen, &gates, &[&all[1], &all[2]], |x, linear| {
                linear(&linear(x, 0).tanh(), 1)
            })
        };
        let (_, journal) =
            Journal::of(|| autocast(Kind::BFloat16, mix).unwrap().to_kind(Kind::Float).square().sum(None).backward());
        Ok((journal, all.map(|it| exact(&it.grad()))))
    });
    assert_eq!((journal.after("kernel grouped_mm ").len(), journal.after("kernel mm ").len()), (6, 0));
    gradients
        .iter()
        .zip(&expected)
        .for_each(|(found, expected)| assert_near(found, &expected.grad(), 5e-2, "a gradient"));
}

#[test]
fn a_deferred_lstm_is_never_whole_on_a_gpu() {
    let build = |vs: &VarStore| nn::lstm(vs.root(), 16, 16, nn::RNNConfig { num_layers: 2, ..Default::default() });
    let (_, eager) = Journal::of(|| build(&VarStore::new(GPU)));
    assert_eq!(eager.after("kernel cat ").len(), 1, "cuDNN's flattening");
    on_mesh([2, 1], |mesh| {
        let mut vs = VarStore::new(GPU);
        let (lstm, journal) = Journal::of(|| deferred(|| build(&vs)));
        ensure!(journal.total("bytes ") < 64 * 16 * 4, "{}", journal.0);
        Plan::new("dp").fully_shard("*").apply(&mut vs, mesh)?;
        let output = lstm.seq(&mesh.shard_batch(&values(0, &[4, 3, 16]), "dp")?.to(GPU)).0;
        ensure!(exact(&output).isfinite().all().int64_value(&[]) == 1);
        Ok(())
    });
}

#[test]
fn no_optimizer_waits_to_skip_a_step() {
    let job = on_gpus().launch(4, |world| {
        let (mesh, mut vs) = (&world.mesh(&[("dp", 2), ("tp", 2)])?, VarStore::new(world.device()));
        let weight = vs.root().var_copy("weight", &values(0, &[6, 4]));
        Plan::new("tp").place("weight", Shard(1)).apply(&mut vs, mesh)?;
        let batch = mesh.shard_batch(&values(1, &[4, 6]), "dp")?.to(world.device());
        let optimizers: [Box<dyn Optimizer>; 3] = [
            Box::new(AdamW::new(&vs, Default::default(), 0.1)?),
            Box::new(Sgd::new(&vs, nn::Sgd { momentum: 0.9, dampening: 0.1, ..Default::default() }, 0.1)?),
            Box::new(Muon::new(&vs, Default::default(), 0.1)?),
        ];
        for mut optimizer in optimizers {
            for factor in [1.0, f64::NAN, 1.0] {
                optimizer.zero_grad();
                (batch.mm(&weight).sin().sum(None) * factor).backward();
                let before = exact(&weight);
                let (norm, journal) = Journal::of(|| optimizer.clip_and_step(1.0));
                ensure!(journal.after("wait ").is_empty(), "{}", journal.0);
                ensure!(exact(&weight).equal(&before) == factor.is_nan());
                ensure!(norm?.double_value(&[]).is_nan() == factor.is_nan());
            }
        }
        Ok(())
    });
    job.unwrap();
}

#[test]
fn dropout_is_drawn_on_the_gpu_in_a_few_passes() {
    let [small, large] = [4, 1024].map(|rows| {
        on_mesh([1, 2], |mesh| {
            let x = Tensor::ones([rows, 3072], (Kind::Float, GPU)).distribute(mesh, &[Replicate, Shard(1)])?;
            let _ = x.dropout(0.1, true);
            let journal = Journal::of(|| x.dropout(0.1, true)).1;
            assert_eq!((journal.after("wait "), journal.after("upload ")), (vec![], vec![]));
            Ok((journal.after("kernel ").len(), journal.total("bytes ") / (rows as usize * 1536)))
        })
    });
    assert!(
        small.0 == large.0 && large.0 < 20 && large.1 <= 33,
        "kernels and bytes per element: {small:?} and {large:?}"
    );
}

#[test]
fn the_heads_chunks_follow_the_smallest_gpus_memory() {
    let job = on_gpus().launch(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        let weight = values(0, &[50_000, 2]).distribute(&mesh, &[Shard(0)])?.set_requires_grad(true);
        // The second GPU has 8 GiB. A 64th of that holds 1,342 rows of 25,000 logits, and the first's twice as many.
        for (rows, chunks) in [(1024, 1), (1400, 2)] {
            let hidden = values(1, &[rows, 2]).to(world.device()).set_requires_grad(true);
            let target = Tensor::ones([rows], (Kind::Int64, world.device()));
            let loss = || linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default());
            let ((loss, journal), trace) = trace(|| Journal::of(loss));
            let (_, kernels) = (loss?, journal.after("kernel ").len());
            ensure!(trace.collectives().len() == chunks && kernels < 100 * chunks, "{kernels} kernels and\n{trace}");
        }
        Ok(())
    });
    job.unwrap();
}

#[test]
fn sums_take_nccls_own_all_reduce_and_reduce_scatter() -> Result<()> {
    Ok(on_gpus().launch(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        for (kind, length) in [(Kind::Float, 6), (Kind::BFloat16, 6), (Kind::BFloat16, 5)] {
            let terms = Tensor::ones([length], (kind, world.device()));
            for (to, collective) in [(Replicate, "all_reduce"), (Shard(0), "reduce_scatter")] {
                let pending = Tensor::from_local(&terms, &mesh, &[Partial(Reduce::Sum)])?;
                let (sum, journal) = Journal::of(|| pending.redistribute(&[to]));
                ensure!(journal.after("nccl ") == [collective], "{kind:?}: {}", journal.0);
                ensure!(sum?.full_tensor()?.equal(&(&terms * 2)));
            }
        }
        Ok(())
    })?)
}

#[test]
fn a_bad_index_is_caught_on_the_gpu() {
    type Read = fn(&Tensor, &Tensor) -> Result<Tensor, tch::TchError>;
    let reads: [Read; 3] = [
        |table, index| Tensor::f_embedding(table, index, -1, false, false),
        |table, index| table.f_index_select(0, index),
        |table, index| table.tr().f_cross_entropy_loss::<Tensor>(index, None, tch::Reduction::Mean, -100, 0.0),
    ];
    for read in reads {
        let job = on_gpus().simulate(2, |world| {
            let table = values(0, &[5, 2]).distribute(&world.mesh(&[("tp", 2)])?, &[Shard(0)])?;
            Ok(read(&table, &Tensor::from_slice(&[1i64, 5]).to(GPU)).map(drop)?)
        });
        let error = job.unwrap_err().to_string();
        assert!(error.contains("out of"), "{error}");
    }
}
