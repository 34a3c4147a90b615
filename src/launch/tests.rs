//! Jobs as their own programs see them. `tests/processes` observes jobs from outside.

use std::time::Duration;

use anyhow::{Context, bail};
use tch::Tensor;

use crate::{DTensor, Error, Launcher, Placement, Reduce, simulate};

#[test]
fn the_first_cause_comes_back_in_full() {
    let text = "x".repeat(100_000) + "\nsecond line";
    let result = simulate(3, |world| match world.rank() {
        1 => Err(anyhow::anyhow!("{text}")).context("outer"),
        _ => world.barrier().context("a later failure"),
    });
    assert!(matches!(result, Err(Error::Rank { rank: 1, cause }) if cause == format!("failed: outer: {text}")));
}

#[test]
fn a_panic_comes_back_even_if_the_other_ranks_ignore_their_errors() {
    let result = simulate(2, |world| {
        assert!(world.rank() == 0, "a bug");
        Ok(world.barrier().is_err())
    });
    assert_eq!(result.unwrap_err().to_string(), "rank 1 panicked: a bug");
}

#[test]
fn libtorchs_errors_come_back_without_their_stack() {
    let error = simulate(1, |_| Ok(Tensor::from(1).f_view([2])?)).unwrap_err().to_string();
    assert!(error.ends_with("is invalid for input of size 1"), "{error}");
}

#[test]
fn ranks_that_wait_in_a_circle_end_at_the_timeout() {
    let result = Launcher::new().timeout(Duration::from_secs(2)).simulate(4, |world| {
        let axis = ["a", "b", "b", "a"][world.rank()];
        Ok(world.mesh(&[("a", 2), ("b", 2)])?.all_reduce(&Tensor::from(1), axis, Reduce::Sum)?)
    });
    let error = result.unwrap_err().to_string();
    assert!(error.contains("along \"a\"") && error.contains("along \"b\""), "{error}");
}

#[test]
fn a_world_that_outlives_its_job_refuses_collectives() {
    let error = simulate(2, Ok).unwrap()[0].barrier().unwrap_err().to_string();
    assert!(error.contains("after its job had ended"), "{error}");
}

#[test]
fn simulated_ranks_share_the_cores_and_leave_other_threads_alone() {
    let on_a_new_thread = || std::thread::spawn(tch::get_num_threads).join().unwrap();
    let before = on_a_new_thread();
    let shares = simulate(2, |_| Ok(tch::get_num_threads())).unwrap();
    assert!(shares.iter().sum::<i32>() <= before.max(2), "{shares:?} of {before}");
    assert_eq!(on_a_new_thread(), before);
}

#[test]
fn ranks_start_with_one_stream_and_manual_seed_restarts_it() {
    let streams = simulate(3, |world| {
        let first = *world.stream().lock();
        world.stream().lock().offset = 9;
        world.manual_seed(5);
        let second = *world.stream().lock();
        Ok((first, second.seed, second.offset))
    });
    let streams = streams.unwrap();
    assert_eq!(streams, [(streams[0].0, 5, 0); 3]);
}

#[test]
fn ranks_fill_a_mesh_in_row_major_order() {
    simulate(6, |world| {
        let mesh = world.mesh(&[("dp", 2), ("tp", 3)])?;
        let (dp, tp) = (mesh.coordinate("dp")?, mesh.coordinate("tp")?);
        assert_eq!((dp, tp, mesh.size("tp")?), (world.rank() / 3, world.rank() % 3, 3));
        for (axis, expected) in [("dp", 0b001001 << tp), ("tp", 0b111 << (3 * dp))] {
            let members = Tensor::from(1i64 << world.rank());
            mesh.all_reduce(&members, axis, Reduce::Sum)?;
            assert_eq!(members.int64_value(&[]), expected);
        }
        assert_eq!(mesh, world.mesh(&[("dp", 2), ("tp", 3)])?);
        assert_ne!(mesh, world.mesh(&[("tp", 2), ("dp", 3)])?);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_bad_mesh_is_explained() {
    simulate(2, |world| {
        let cases: [(&[(&str, usize)], &str); 5] = [
            (&[], "at least one axis"),
            (&[("tp", 3)], "must multiply to the number of ranks, 2"),
            (&[("dp", 0), ("tp", 2)], "must multiply"),
            (&[("dp", usize::MAX), ("tp", usize::MAX - 1)], "must multiply"),
            (&[("tp", 1), ("tp", 2)], "names the axis \"tp\" twice"),
        ];
        for (axes, message) in cases {
            let Err(error) = world.mesh(axes) else { bail!("{axes:?} was accepted") };
            assert!(error.to_string().contains(message), "{error}");
        }
        let error = world.mesh(&[("tp", 2)])?.size("dp").unwrap_err();
        assert_eq!(error.to_string(), "mesh: there is no axis \"dp\" among [\"tp\"]");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_job_goes_on_after_errors_that_all_its_ranks_catch() {
    for c10d in [false, true] {
        let job = Launcher::new().force_c10d(c10d).check(true).launch(2, |world| {
            let mesh = world.mesh(&[("tp", 2)])?;
            let x = Tensor::from_slice(&[1f32, 2.0, 3.0]).distribute(&mesh, &[Placement::Shard(0)])?;
            assert!(x.f_add(&Tensor::from_slice(&[1f32, 2.0])).is_err());
            assert!(mesh.all_reduce(&x, "tp", Reduce::Sum).is_err());
            let error = x.f_add(&Tensor::from_slice(&[world.rank() as f32; 3])).unwrap_err().to_string();
            assert!(error.contains("rank 1 holds other values than rank 0") && error.contains("add"), "{error}");
            assert_eq!(f64::try_from(x.sum(None))?, 6.0);
            Ok(())
        });
        job.unwrap();
    }
}

#[test]
fn a_tests_rank_0_draws_as_the_other_ranks_do_while_other_threads_draw() {
    let (draw, mut result) = (|| Tensor::rand([8], tch::kind::FLOAT_CPU), None);
    let job = crate::launch(2, |world| {
        if world.rank() == 0 {
            drop(std::thread::spawn(draw).join());
        }
        let drawn = draw();
        world.group().check_equal("", &drawn, "the draw")?;
        tch::manual_seed(1);
        result = Some(draw());
        tch::manual_seed(1);
        anyhow::ensure!(result == Some(draw()) && result != Some(drawn));
        Ok(())
    });
    assert!(job.is_ok() && result.is_some(), "{job:?}");
}
