//! What the GPU is asked to do, as the emulator records it.

use std::ffi::{CStr, c_char};

use anyhow::{Result, ensure};
use tch::nn::{self, VarStore};
use tch::{Kind, Tensor};
use tch_dtensor::Placement::{Partial, Replicate, Shard};
use tch_dtensor::optim::{AdamW, Muon, Optimizer, Sgd};
use tch_dtensor::{DTensor, LossOptions, Plan, Reduce, linear_cross_entropy, trace};

use crate::attention::{CUDNN, Case, EFFICIENT, FLASH, LONG};
use crate::support::{GPU, exact, on_gpus, on_mesh, values};
use crate::training::{FAMILIES, training};

/// Lines such as `kernel mm [4, 8]`, `wait copy_`, `upload 256` and `nccl all_reduce`.
struct Journal(String);

impl Journal {
    /// What this thread's GPU does during `f`.
    fn of<T>(f: impl FnOnce() -> T) -> (T, Self) {
        #[allow(unsafe_code)]
        // SAFETY: the emulator defines both functions with these types, and the text lasts until the next call.
        unsafe {
            let symbols = [c"emulated_begin_journal", c"emulated_end_journal"];
            let [begin, end] = symbols.map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
            assert!(!begin.is_null(), "this test needs the emulator; run scripts/check-gpu --emulated");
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
}

#[test]
fn each_attention_kernel_gets_only_its_ranks_rows_and_heads() {
    let grouped = |case| Case { groups: 2, ..case };
    let cases = [FLASH, grouped(FLASH), EFFICIENT, CUDNN, grouped(CUDNN)];
    for (case, kernel) in cases.into_iter().zip(["flash", "flash", "efficient", "cudnn", "cudnn"]) {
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
                let downloaded: usize = journal.after("download ").iter().map(|it| it.parse::<usize>().unwrap()).sum();
                ensure!(downloaded < 16 << 10, "{json} {fsdp} {kind:?}: {downloaded} bytes go to the host");
                ensure!(journal.after("kernel _fused_adamw_ ").len() == 1 && loss?.isfinite().int64_value(&[]) == 1);
            }
        }
        Ok(())
    });
    job.unwrap();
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
fn dropout_is_drawn_on_the_gpu_in_a_number_of_kernels_that_does_not_grow() {
    let [small, large] = [4, 1024].map(|rows| {
        on_mesh([1, 2], |mesh| {
            let x = Tensor::ones([rows, 3072], (Kind::Float, GPU)).distribute(mesh, &[Replicate, Shard(1)])?;
            let _ = x.dropout(0.1, true);
            let journal = Journal::of(|| x.dropout(0.1, true)).1;
            assert_eq!((journal.after("wait "), journal.after("upload ")), (vec![], vec![]));
            Ok(journal.after("kernel ").len())
        })
    });
    assert!(small == large && large < 40, "{small} and {large} kernels");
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
