//! The layouts and refusals of the four families under `strict`, from the pure function and from real ranks alike.

use tch_dtensor::Placement::{self, Shard as S};
use tch_dtensor::by_name::{Argument, TensorLayout, call, infer_layouts};
use tch_dtensor::{DTensor, strict};

use crate::support::{P, R, on_mesh, place, values};

const SHARDED: &str = "is split over";
const PARTIAL: &str = "is Partial over";

/// `expected` is the results' number of dims and placements, or a part of the message.
fn case(
    op: &str,
    mesh: &[usize],
    ndim: usize,
    placements: &[Placement],
    arguments: &[(&str, Argument)],
    expected: Result<(usize, &[Placement]), &str>,
) {
    let shape = vec![8; ndim];
    let judge = |results: tch_dtensor::Result<Vec<TensorLayout>>| match (results, expected) {
        (Ok(results), Ok(expected)) => {
            assert_eq!(results.len(), if op == "max_with_index" { 2 } else { 1 });
            results.iter().for_each(|result| assert_eq!((result.shape.len(), &result.placements[..]), expected));
        }
        (Err(error), Err(part)) => assert!(error.to_string().contains(part), "{error}"),
        (results, _) => panic!("{op} on {placements:?} with {arguments:?} gave {results:?}"),
    };
    judge(infer_layouts(op, mesh, &[TensorLayout::new(&shape, placements)], arguments));
    on_mesh(mesh, |mesh| {
        let x = place(&values(&shape, 1), mesh, placements);
        let results = strict(|| call(op, &[&x], arguments));
        judge(
            results.map(|all| all.iter().map(|it| TensorLayout::new(&it.size(), &it.placements().unwrap())).collect()),
        );
    });
}

#[test]
#[rustfmt::skip]
fn softmax_keeps_its_layout_unless_its_dim_is_sharded() {
    case("softmax", &[2, 4], 2, &[S(0), R], &[("dim", 1.into())], Ok((2, &[S(0), R])));
    case("softmax", &[2, 4], 2, &[R, S(1)], &[("dim", 0.into())], Ok((2, &[R, S(1)])));
    case("softmax", &[2, 4], 2, &[R, R], &[("dim", 0.into())], Ok((2, &[R, R])));
    case("softmax", &[2, 4], 2, &[S(0), R], &[("dim", 0.into())], Err(SHARDED));
    case("softmax", &[2, 4], 2, &[R, S(1)], &[("dim", (-1).into())], Err(SHARDED));
    case("softmax", &[2, 2, 2], 3, &[S(0), S(1), R], &[("dim", 2.into())], Ok((3, &[S(0), S(1), R])));
    case("softmax", &[8], 2, &[S(0)], &[("dim", (-1).into())], Ok((2, &[S(0)])));
    case("softmax", &[8], 2, &[S(0)], &[("dim", 1.into())], Ok((2, &[S(0)])));
    case("softmax", &[8], 2, &[S(0)], &[("dim", 0.into())], Err(SHARDED));
    case("softmax", &[8], 2, &[S(1)], &[("dim", 0.into())], Ok((2, &[S(1)])));
    case("softmax", &[2, 4], 3, &[S(0), S(2)], &[("dim", 1.into())], Ok((3, &[S(0), S(2)])));
    case("softmax", &[2, 2], 2, &[S(0), R], &[("dim", 1.into())], Ok((2, &[S(0), R])));
    case("softmax", &[2, 2, 2], 3, &[S(0), S(2), S(0)], &[("dim", 1.into())], Ok((3, &[S(0), S(2), S(0)])));
    case("softmax", &[2, 4], 2, &[S(0), S(1)], &[("dim", 1.into())], Err(SHARDED));
}

#[test]
#[rustfmt::skip]
fn cumsum_keeps_its_layout_unless_its_dim_is_sharded_or_it_is_partial() {
    case("cumsum", &[2, 4], 2, &[S(0), R], &[("dim", (-1).into())], Ok((2, &[S(0), R])));
    case("cumsum", &[2, 3, 4], 3, &[S(0), R, S(2)], &[("dim", 1.into())], Ok((3, &[S(0), R, S(2)])));
    case("cumsum", &[2, 4], 2, &[R, S(1)], &[("dim", (-2).into())], Ok((2, &[R, S(1)])));
    case("cumsum", &[2, 4], 2, &[S(0), S(1)], &[("dim", (-1).into())], Err(SHARDED));
    case("cumsum", &[2, 4], 2, &[P, R], &[("dim", (-1).into())], Err(PARTIAL));
    case("cumsum", &[2, 4], 2, &[S(0), R], &[("dim", 1.into())], Ok((2, &[S(0), R])));
    case("cumsum", &[2, 4], 2, &[S(0), R], &[("dim", 0.into())], Err(SHARDED));
}

#[test]
#[rustfmt::skip]
fn histc_is_partial_on_exactly_the_axes_that_shard_its_input() {
    case("histc", &[2, 4], 2, &[R, S(1)], &[("bins", 50.into()), ("min", 0.into()), ("max", 10.into())], Ok((1, &[R, P])));
    case("histc", &[2, 4], 2, &[S(0), S(1)], &[("bins", 200.into()), ("min", (-5).into()), ("max", 5.into())], Ok((1, &[P, P])));
    case("histc", &[2, 4], 2, &[R, R], &[("bins", 100.into()), ("min", 0.into()), ("max", 3.into())], Ok((1, &[R, R])));
    case("histc", &[8], 2, &[S(0)], &[("bins", 100.into()), ("min", 0.into()), ("max", 3.into())], Ok((1, &[P])));
    case("histc", &[2, 4], 2, &[P, R], &[("bins", 100.into()), ("min", 0.into()), ("max", 3.into())], Err(PARTIAL));
    case("histc", &[2, 4], 2, &[S(0), R], &[("bins", 100.into()), ("min", 0.into()), ("max", 0.into())], Ok((1, &[P, R])));
    case("histc", &[2, 4], 2, &[S(0), R], &[("bins", 0.into()), ("min", 0.into()), ("max", 3.into())], Err("bins must be positive"));
    case("histc", &[2, 4], 2, &[S(0), R], &[("bins", (-10).into()), ("min", 0.into()), ("max", 3.into())], Err("bins must be positive"));
    case("histc", &[2, 4], 2, &[S(0), R], &[("bins", 100.into()), ("min", 5.into()), ("max", 3.into())], Err("exceeds max"));
}

#[test]
#[rustfmt::skip]
fn max_with_index_drops_or_keeps_an_unsharded_dim() {
    case("max_with_index", &[2, 4], 3, &[R, S(1)], &[("dim", 0.into()), ("keepdim", true.into())], Ok((3, &[R, S(1)])));
    case("max_with_index", &[2, 2, 2], 3, &[S(0), R, S(2)], &[("dim", 1.into()), ("keepdim", true.into())], Ok((3, &[S(0), R, S(2)])));
    case("max_with_index", &[2, 4], 3, &[R, R], &[("dim", 0.into()), ("keepdim", true.into())], Ok((3, &[R, R])));
    case("max_with_index", &[2, 4], 3, &[S(0), R], &[("dim", 1.into()), ("keepdim", false.into())], Ok((2, &[S(0), R])));
    case("max_with_index", &[2, 4], 3, &[S(0), R], &[("dim", 0.into()), ("keepdim", true.into())], Err(SHARDED));
    case("max_with_index", &[2, 4], 3, &[R, S(1)], &[("dim", 1.into()), ("keepdim", true.into())], Err(SHARDED));
    case("max_with_index", &[2, 4], 3, &[P, S(1)], &[("dim", 1.into()), ("keepdim", true.into())], Err(PARTIAL));
    case("max_with_index", &[2, 4], 3, &[S(0), R], &[("dim", 5.into()), ("keepdim", true.into())], Err("out of range"));
}

#[test]
#[rustfmt::skip]
fn several_dims_strided_shards_and_axes_of_one_rank_follow_the_same_rules() {
    let strided = Placement::Blocks { dim: 1, outer: 2, extent: 2 };
    case("Softmax", &[2], 3, &[S(0)], &[("dim", vec![1, 2].into())], Ok((3, &[S(0)])));
    case("LogSoftmax", &[2], 3, &[S(2)], &[("dim", vec![1, -1].into())], Err(SHARDED));
    case("softmax", &[2], 2, &[P], &[], Err(PARTIAL));
    case("CumsumExt", &[2], 2, &[strided], &[("dim", 1.into())], Err(SHARDED));
    case("CumsumExt", &[2], 2, &[strided], &[("dim", 0.into())], Ok((2, &[strided])));
    case("cumsum", &[2, 2], 2, &[S(1), S(1)], &[("dim", 1.into())], Err(SHARDED));
    case("cumsum", &[1, 2], 2, &[S(1), S(0)], &[("dim", 1.into())], Ok((2, &[S(1), S(0)])));
    case("HistcExt", &[1, 2], 2, &[S(1), S(0)], &[], Ok((1, &[R, P])));
    case("argmin", &[2, 2], 3, &[S(0), S(2)], &[("dim", 1.into())], Ok((2, &[S(0), S(1)])));
}

#[test]
#[rustfmt::skip]
fn arguments_of_the_wrong_type_are_named() {
    case("cumsum", &[2], 2, &[R], &[("dim", 1.0.into())], Err("dim must be an integer"));
    case("cumsum", &[2], 2, &[R], &[], Err("dim is missing"));
    case("softmax", &[2], 2, &[R], &[("dim", (-3).into())], Err("out of range"));
    case("softmax", &[2], 2, &[R], &[("axis", 0.into())], Err("none of its arguments"));
    case("histc", &[2], 2, &[R], &[("bins", 2.5.into())], Err("bins must be an integer"));
    case("histc", &[2], 2, &[R], &[("max", "ten".into())], Err("max must be a number"));
    case("SOFTMAX", &[2], 2, &[R], &[], Err("no op has this name"));
}

#[test]
fn tensor_inputs_of_softmax_must_be_laid_out_alike() {
    let inputs = [TensorLayout::new(&[4, 4], &[S(0)]), TensorLayout::new(&[4, 4], &[R])];
    let error = infer_layouts("softmax_backward", &[2], &inputs, &[]).unwrap_err().to_string();
    assert!(error.contains("differ") && error.contains("redistribute(&[Shard(0)])"), "{error}");
    on_mesh(&[2], |mesh| {
        let (grad, output) = (place(&values(&[4, 4], 1), mesh, &[S(0)]), place(&values(&[4, 4], 2), mesh, &[R]));
        assert!(
            strict(|| call("softmax_backward", &[&grad, &output], &[])).unwrap_err().to_string().contains("differ")
        );
        assert_eq!(call("softmax_backward", &[&grad, &output], &[]).unwrap()[0].placements().unwrap(), [S(0)]);
    });
}
