//! The smallest inputs for faults that other sharding systems have shipped.

use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::by_name::call;
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, Mesh, Plan, Reduce, Rule, checkpoint, deferred, register_rule, simulate};

use crate::support::{P, R, arange, assert_fails, assert_same, flat, on_mesh, place, tensor, values};

fn partial(mesh: &Mesh, terms: [&[f64]; 2]) -> Tensor {
    Tensor::from_local(&Tensor::from_slice(terms[mesh.coordinate("a").unwrap()]), mesh, &[P]).unwrap()
}

fn ones(shape: &[i64]) -> Tensor {
    Tensor::ones(shape, tch::kind::DOUBLE_CPU)
}

#[track_caller]
fn assert_near(ours: &Tensor, expected: &[f64]) {
    let ours = flat(ours);
    assert!(ours.len() == expected.len() && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6), "{ours:?}");
}

#[test]
fn a_scalar_is_added_once() {
    on_mesh(&[2], |mesh| {
        assert_eq!(flat(&(place(&arange(&[10]), mesh, &[S(0)]).sum(None) + 10)), [55.0]);
        assert_eq!(flat(&(partial(mesh, [&[1.0, 2.0], &[3.0, 4.0]]) + 10)), [14.0, 16.0]);
    });
}

#[test]
fn a_nonlinear_op_sees_the_sum_and_not_its_terms() {
    on_mesh(&[2], |mesh| {
        let x = || partial(mesh, [&[2.0, -3.0], &[-1.0, 1.0]]);
        assert_eq!(flat(&x().max()), [1.0]);
        assert_eq!(flat(&x().relu()), [1.0, 0.0]);
        assert_eq!(flat(&(x() * x())), [1.0, 4.0]);
        assert_eq!(flat(&(x() * f64::INFINITY)), [f64::INFINITY, f64::NEG_INFINITY]);
    });
}

#[test]
fn terms_cancel_before_a_narrowing_cast() {
    on_mesh(&[2], |mesh| assert_eq!(flat(&partial(mesh, [&[1000.5], &[-1000.0]]).to_kind(Kind::BFloat16)), [0.5]));
}

#[test]
fn a_scalar_reads_whole_on_each_rank_and_on_one_alone() {
    let sums = on_mesh(&[2], |mesh| {
        let sum = place(&tensor(&[1.0, 2.0, 3.0, 4.0], &[4]), mesh, &[S(0)]).sum(None);
        if mesh.coordinate("a").unwrap() == 0 {
            assert_eq!((sum.double_value(&[]), format!("{sum:?}")), (10.0, "[10]".into()));
        }
        f64::try_from(&sum).unwrap()
    });
    assert_eq!(sums, [10.0, 10.0]);
}

#[test]
fn a_bias_is_added_once() {
    on_mesh(&[2], |mesh| {
        let bias = place(&tensor(&[100.0], &[1]), mesh, &[R]).set_requires_grad(true);
        let y = place(&ones(&[1, 2]), mesh, &[S(1)]).linear(&place(&ones(&[1, 2]), mesh, &[S(1)]), Some(&bias));
        y.sum(None).backward();
        assert_eq!((flat(&y), flat(&bias.grad())), (vec![102.0], vec![1.0]));
    });
}

#[test]
fn a_mean_divides_by_the_global_count() {
    on_mesh(&[2], |mesh| {
        assert_near(&place(&arange(&[3, 4]), mesh, &[S(0)]).mean(None), &[5.5]);
        assert_near(&place(&arange(&[1, 4]), mesh, &[S(0)]).mean(None), &[1.5]);
    });
}

#[test]
fn from_local_finds_the_global_shape_of_uneven_shards() {
    on_mesh(&[4], |mesh| {
        let rows = [3, 3, 3, 1][mesh.coordinate("a").unwrap()];
        assert_eq!(Tensor::from_local(&ones(&[rows, 2]), mesh, &[S(0)]).unwrap().size(), [10, 2]);
    });
}

#[test]
fn from_local_tells_every_rank_of_one_that_lacks_the_sharded_dim() {
    for lacking in 0..2 {
        on_mesh(&[2], |mesh| {
            let local = if mesh.coordinate("a").unwrap() == lacking { ones(&[0]) } else { ones(&[2, 1]) };
            assert_fails(Tensor::from_local(&local, mesh, &[S(1)]), &["from_local"]);
        });
    }
}

#[test]
fn indices_of_a_max_are_global() {
    on_mesh(&[2], |mesh| {
        let x = tensor(&[9., 1., 2., 7., 1., 2., 8., 3., 0., 5., 5., 0.], &[3, 4]);
        let (values, indices) = place(&x, mesh, &[S(1)]).max_dim(1, false);
        assert_eq!((flat(&values), flat(&indices)), (vec![9.0, 8.0, 5.0], vec![0.0, 2.0, 1.0]));
    });
}

#[test]
fn a_scan_carries_on_across_shards() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[2, 4]), mesh, &[S(1)]).set_requires_grad(true);
        let y = x.cumsum(1, None);
        y.sum(None).backward();
        assert_eq!(flat(&y), [1., 2., 3., 4., 1., 2., 3., 4.]);
        assert_eq!(flat(&x.grad()), [4., 3., 2., 1., 4., 3., 2., 1.]);
    });
}

#[test]
fn bin_edges_are_the_same_on_every_rank() {
    on_mesh(&[2], |mesh| {
        let x = place(&tensor(&[0.0, 1.0, 2.0, 10.0], &[4]), mesh, &[S(0)]);
        assert_eq!(flat(&x.histc(2)), [3.0, 1.0]);
        assert_eq!(flat(&call("histc", &[&x], &[("bins", 2.into()), ("max", 2.into())]).unwrap()[0]), [1.0, 2.0]);
    });
}

#[test]
fn views_keep_the_order_of_elements() {
    on_mesh(&[4], |mesh| {
        assert_eq!(flat(&place(&arange(&[12, 8]), mesh, &[S(1)]).view([16, 6])), flat(&arange(&[96])));
        assert_eq!(flat(&place(&arange(&[6, 256]), mesh, &[S(0)]).view([-1])), flat(&arange(&[1536])));
    });
}

#[test]
fn a_write_to_a_partial_reaches_its_earlier_views() {
    on_mesh(&[2], |mesh| {
        let mut sums = place(&ones(&[12, 12]), mesh, &[S(0)]).sum_dim_intlist(0, false, None);
        let view = sums.view([3, 4]);
        let _ = sums.clamp_max_(2);
        assert_eq!((flat(&sums), flat(&view)), (vec![2.0; 12], vec![2.0; 12]));
    });
}

#[test]
fn a_write_through_a_gathered_view_reaches_its_base() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[4, 2]), mesh, &[S(0)]);
        let _ = x.narrow(0, 0, 2).zero_();
        assert_eq!(flat(&x.sum(None)), [4.0]);
    });
}

#[test]
fn a_cached_call_holds_no_scalar() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[2]), mesh, &[S(0)]);
        assert_eq!([1.0, 2.0, 3.0].map(|factor| flat(&(&x * factor))[1]), [1.0, 2.0, 3.0]);
    });
}

#[test]
fn random_values_depend_on_the_seed_alone() {
    let draw = |ranks: usize, placement, seed| {
        let draws = simulate(ranks, |world| {
            let x = place(&ones(&[5, 6]), &world.mesh(&[("a", ranks)])?, &[placement]);
            world.manual_seed(seed);
            Ok([flat(&x.dropout(0.5, true)), flat(&x.copy().uniform_(0.0, 1.0)), flat(&x.copy().uniform_(0.0, 1.0))])
        });
        draws.unwrap().pop().unwrap()
    };
    let expected = draw(1, R, 7);
    assert!(
        expected[0].contains(&0.0)
            && expected[0].contains(&2.0)
            && expected[1] != expected[2]
            && expected != draw(1, R, 8)
    );
    for (ranks, placement) in
        [1, 2, 4].into_iter().flat_map(|ranks| [R, S(0), S(1)].map(|placement| (ranks, placement)))
    {
        assert_eq!(draw(ranks, placement, 7), expected, "{placement:?} on {ranks}");
    }
}

#[test]
fn padding_idx_is_a_global_row() {
    on_mesh(&[2], |mesh| {
        let table = place(&ones(&[4, 1]), mesh, &[S(0)]).set_requires_grad(true);
        Tensor::embedding(&table, &Tensor::from_slice(&[0i64, 1, 2, 3]), 1, false, false).sum(None).backward();
        assert_eq!(flat(&table.grad()), [1.0, 0.0, 1.0, 1.0]);
    });
}

#[test]
fn tied_weights_get_both_gradients() {
    on_mesh(&[2], |mesh| {
        let w = place(&tensor(&[1.0, 2.0, 3.0, 4.0], &[4, 1]), mesh, &[S(0)]).set_requires_grad(true);
        let y = Tensor::embedding(&w, &Tensor::from_slice(&[1i64]), -1, false, false).matmul(&w.tr()).sum(None);
        y.backward();
        assert_eq!((flat(&y), flat(&w.grad())), (vec![20.0], vec![2.0, 12.0, 2.0, 2.0]));
    });
}

#[test]
fn replicas_count_once_in_a_gradient_norm() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let (a, b) = (vs.root().zeros("a", &[2]), vs.root().zeros("b", &[1]));
        Plan::new("a").place("a", S(0)).apply(&mut vs, mesh).unwrap();
        ((&a * Tensor::from_slice(&[3.0f32, 4.0])).sum(None) + (&b * 12).sum(None)).backward();
        assert_near(&Tensor::stack(&[a.grad().norm(), b.grad().norm()], 0).norm(), &[13.0]);
        nn::Sgd::default().build(&vs, 0.1).unwrap().clip_grad_norm(1.0);
        assert_near(&a.grad(), &[0.230769, 0.307692]);
        assert_near(&b.grad(), &[0.923077]);
    });
}

#[test]
fn a_lone_log_softmax_has_its_own_gradient() {
    on_mesh(&[2], |mesh| {
        let x = place(&arange(&[1, 4]), mesh, &[S(1)]).set_requires_grad(true);
        x.log_softmax(1, None).sum(None).backward();
        assert_near(&x.grad(), &[0.871766, 0.651423, 0.052469, -1.575657]);
    });
}

#[test]
fn seeding_tch_restarts_the_draws_for_dtensors() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[5, 6]), mesh, &[S(0)]);
        let draw = |x: &Tensor| [x.randn_like(), x.dropout(0.5, true), x.multinomial(3, true).to_kind(Kind::Double)];
        let seeded = move |seed, x: &Tensor| {
            tch::manual_seed(seed);
            draw(x).each_ref().map(flat)
        };
        let first = seeded(7, &x);
        assert!(first == seeded(7, &x) && first != draw(&x).each_ref().map(flat) && first != seeded(8, &x));
        let handed_over = x.shallow_clone();
        assert_eq!(first, std::thread::spawn(move || seeded(7, &handed_over)).join().unwrap());
        // A data loader's thread may seed while the rank draws.
        tch::manual_seed(7);
        std::thread::spawn(|| tch::manual_seed(9)).join().unwrap();
        assert_eq!(first, draw(&x).each_ref().map(flat));
    });
}

#[test]
fn deferred_variables_follow_the_seed_of_their_construction() {
    on_mesh(&[2], |mesh| {
        let built = [7, 8, 7].map(|seed| {
            tch::manual_seed(seed);
            let vs = nn::VarStore::new(Device::Cpu);
            (deferred(|| vs.root().randn("w", &[5], 0.0, 1.0)), vs)
        });
        let [first, other, again] = built.map(|(w, mut vs)| {
            Plan::new("a").place("w", S(0)).apply(&mut vs, mesh).unwrap();
            flat(&w)
        });
        assert!(first == again && first != other);
    });
}

#[test]
fn loading_weights_changes_no_draw_and_resuming_repeats_them() {
    let folder = tempfile::tempdir().unwrap();
    let epochs = |saves: bool, loads: bool| {
        let run = |world: tch_dtensor::World| {
            let mut vs = nn::VarStore::new(Device::Cpu);
            let w = vs.root().ones("w", &[4]);
            Plan::new("a").place("w", S(0)).apply(&mut vs, &world.mesh(&[("a", 2)])?)?;
            world.manual_seed(if saves { 1 } else { 2 });
            let (mut optimizer, mut noise) = (AdamW::new(&vs, Default::default(), 0.1)?, Vec::new());
            if saves {
                checkpoint::save(folder.path(), &vs, Some(&optimizer), 0)?;
            }
            for _ in 0..3 {
                if loads {
                    checkpoint::load(folder.path(), &mut vs, None)?;
                }
                noise.push(flat(&w.randn_like()));
            }
            checkpoint::load(folder.path(), &mut vs, Some(&mut optimizer))?;
            Ok((noise, flat(&w.randn_like())))
        };
        simulate(2, run).unwrap().remove(0)
    };
    let (saved, resumed) = epochs(true, false);
    assert_eq!(resumed, saved[0]);
    assert_eq!(epochs(true, true).0, saved);
    assert_eq!(epochs(false, true), (epochs(false, false).0, resumed));
}

#[test]
fn an_in_place_op_resizes_its_target_as_on_one_device() {
    let (a, b) = (values(&[3, 5, 4], 1), values(&[3, 4, 10], 2));
    let expected = ones(&[1]).addbmm_(&a, &b);
    let (a, b, expected) = (flat(&a), flat(&b), flat(&expected));
    on_mesh(&[2], |mesh| {
        for target in [None, Some(R), Some(S(0)), Some(P)] {
            for operand in [R, P, S(0), S(1), S(2)] {
                let mut target = target.map_or_else(|| ones(&[1]), |it| place(&ones(&[1]), mesh, &[it]));
                let what = format!("{} and {operand:?}", target.describe());
                let result =
                    target.addbmm_(&place(&tensor(&a, &[3, 5, 4]), mesh, &[operand]), &tensor(&b, &[3, 4, 10]));
                for ours in [result, target] {
                    assert_same(&ours, &tensor(&expected, &[5, 10]), &what);
                }
            }
        }
    });
}

/// Rules belong to the whole process, so these ops occur in no other test.
#[test]
fn a_registered_rule_that_gives_other_values_is_refused() {
    type Call = fn(&Tensor) -> Result<Tensor, tch::TchError>;
    let rule = |signature| Rule::new(signature).unwrap();
    let (shuffle, median): (Call, Call) = (|x| x.unsqueeze(2).f_channel_shuffle(2), Tensor::f_nanmedian);
    let cases = [
        ("channel_shuffle", shuffle, rule("n c _ -> n c _"), S(1), false),
        ("channel_shuffle", shuffle, rule("n _ _ -> n _ _"), S(0), true),
        ("channel_shuffle", shuffle, rule("n _ _ -> n _ _").linear_in(0), P, true),
        ("nanmedian.default", median, rule("~ ->").linear_in(0), P, false),
        ("nanmedian.default", median, rule("* ->"), S(0), false),
        ("nanmedian.default", median, rule("* ->").combine(Reduce::Max), S(0), false),
    ];
    for (op, call, rule, placement, is_true) in cases {
        register_rule(op, rule).unwrap();
        on_mesh(&[2], |mesh| {
            for shape in [[4, 8], [400, 300]] {
                let ours = call(&place(&values(&shape, 1), mesh, &[placement]));
                if is_true {
                    assert_same(&ours.unwrap(), &call(&values(&shape, 1)).unwrap(), op);
                } else {
                    assert_fails(ours, &["register_rule is false"]);
                }
            }
        });
    }
}

#[test]
fn lost_parallelism_is_printed_once_unless_the_program_has_a_logger() {
    const NAME: &str = "faults::lost_parallelism_is_printed_once_unless_the_program_has_a_logger";
    let Ok(level) = std::env::var("LOGGER_LEVEL") else {
        let printed = |level: &str| {
            let mut copy = std::process::Command::new(std::env::current_exe().unwrap());
            let output = copy.args([NAME, "--exact", "--nocapture"]).env("LOGGER_LEVEL", level).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            [output.stderr, output.stdout].map(|text| String::from_utf8(text).unwrap())
        };
        let causes = |text: &str| ["flip: ", "_cdist_forward", "take turns"].map(|it| text.matches(it).count());
        let [stderr, _] = printed("");
        assert_eq!((causes(&stderr), stderr.lines().count()), ([1; 3], 3), "{stderr}");
        let [stderr, logged] = printed("warn");
        assert_eq!((&*stderr, causes(&logged)), ("", [1; 3]), "{logged}");
        return assert_eq!(printed("off")[0], "");
    };
    if !level.is_empty() {
        env_logger::Builder::new().parse_filters(&level).target(env_logger::Target::Stdout).init();
    }
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let [first, second] = ["first", "second"].map(|name| vs.root().add(name, ones(&[2, 2]), true));
        Plan::new("a").stages(&["first", "second"]).apply(&mut vs, mesh).unwrap();
        for _ in 0..2 {
            let x = place(&ones(&[4, 2]), mesh, &[S(0)]).set_requires_grad(true);
            (x.full_tensor().unwrap() + x.redistribute(&[R]).unwrap()).sum(None).backward();
            drop((x.flip(0), Tensor::cdist(&x, &x, 1.0, None)));
            let normalised = |_| {
                let loss = ones(&[2, 2]).mm(&first).mm(&second).sum(None);
                &loss / f64::try_from(&loss).unwrap()
            };
            mesh.pipeline("a", 2, normalised).unwrap();
        }
    });
}

#[test]
fn channels_stay_last_through_an_image_of_one_pixel() {
    let strides = |x: &Tensor| {
        let (pooled, indices) = x.max_pool2d_with_indices([2, 2], [2, 2], [0, 0], [1, 1], false);
        let pooled = pooled.set_requires_grad(true);
        let spread = pooled.max_unpool2d(&indices, [2, 2]);
        let gradient = Tensor::run_backward(&[spread.square().sum(None)], &[&pooled], false, false).remove(0);
        [spread.stride(), pooled.upsample_nearest2d([2, 2], None, None).stride(), gradient.stride()[..2].to_vec()]
    };
    on_mesh(&[2], |mesh| {
        let x = values(&[4, 2, 2, 3], 1).permute([0, 3, 1, 2]);
        for placement in [R, S(0), S(1), S(2)] {
            assert_eq!(strides(&place(&x, mesh, &[placement])), strides(&x), "{placement:?}");
        }
    });
}

#[test]
fn logits_that_are_overwritten_through_data_are_an_error_in_backward() {
    on_mesh(&[2], |mesh| {
        let logits = place(&values(&[2, 4], 1), mesh, &[S(1)]).set_requires_grad(true) * 1;
        let target = Tensor::from_slice(&[1i64, 3]);
        let loss = logits.cross_entropy_loss::<Tensor>(&target, None, tch::Reduction::Mean, -100, 0.0);
        let _ = logits.data().zero_();
        assert_fails(loss.f_backward(), &["cross_entropy", "overwritten"]);
    });
}
