//! Key/value caches and sampling, which must gather neither keys nor logits.

use tch::kind::DOUBLE_CPU;
use tch::{IndexOp, Kind, Reduction, Tensor};
use tch_dtensor::Placement::{self, Shard as S};
use tch_dtensor::{DTensor, LossOptions, Mesh, linear_cross_entropy, no_gather, trace};

use crate::support::{R, assert_same, flat, on_mesh, place, values};

const TOKENS: i64 = 5;

/// Takes one token's keys `[batch, heads, 1, width]`, and gives those of all tokens so far.
type Append = fn(cache: &mut Option<Tensor>, keys: &Tensor, at: i64) -> Tensor;

fn zeros(keys: &Tensor, leading: &[i64]) -> Tensor {
    let (batch, heads, _, width) = keys.size4().unwrap();
    keys.new_zeros([leading, &[batch, heads, TOKENS, width]].concat(), DOUBLE_CPU)
}

fn concatenated(cache: &mut Option<Tensor>, keys: &Tensor, empty: Tensor) -> Tensor {
    let longer = Tensor::cat(&[&cache.take().unwrap_or(empty), keys], 2);
    cache.insert(longer).shallow_clone()
}

fn written(cache: &Tensor, keys: &Tensor, at: i64) -> Tensor {
    cache.narrow(2, at, 1).copy_(keys);
    cache.narrow(2, 0, at + 1)
}

const CACHES: [Append; 7] = [
    |cache, keys, _| concatenated(cache, keys, Tensor::zeros([4, 3, 0, 2], DOUBLE_CPU)),
    |cache, keys, _| concatenated(cache, keys, Tensor::zeros([0], DOUBLE_CPU)),
    |cache, keys, at| written(cache.get_or_insert_with(|| zeros(keys, &[])), keys, at),
    |cache, keys, at| written(&cache.get_or_insert_with(|| zeros(keys, &[4, 2])).i((3, 1)), keys, at),
    |cache, keys, at| written(cache.get_or_insert_with(|| keys.repeat([1, 1, TOKENS, 1]).zeros_like()), keys, at),
    |cache, keys, at| {
        let cache = cache.get_or_insert_with(|| zeros(keys, &[]));
        cache.index_copy_(2, &Tensor::from_slice(&[at]), keys).narrow(2, 0, at + 1)
    },
    |cache, keys, at| {
        let cache = cache.get_or_insert_with(|| zeros(keys, &[]));
        cache.index_put_(&[None, None, Some(Tensor::from_slice(&[at]))], keys, false).i((.., .., ..at + 1))
    },
];

#[test]
fn a_cache_is_sharded_as_its_keys_are_and_no_token_moves_data() {
    let decode = |append: Append, to_mesh: &dyn Fn(Tensor) -> Tensor| {
        let tokens = Vec::from_iter((0..TOKENS).map(|at| to_mesh(values(&[4, 3, 1, 2], at as u64))));
        trace(|| {
            let mut cache = None;
            let attend = |(token, at): (&Tensor, i64)| {
                let keys = append(&mut cache, token, at);
                assert_eq!(keys.placements(), token.placements(), "{}", keys.describe());
                Tensor::scaled_dot_product_attention(token, &keys, &keys, None::<Tensor>, 0.0, false, None, false)
            };
            Tensor::cat(&Vec::from_iter(tokens.iter().zip(0..).map(attend)), 2)
        })
    };
    on_mesh(&[2, 2], |mesh| {
        for (index, append) in CACHES.into_iter().enumerate() {
            let (ours, record) = decode(append, &|keys| place(&keys, mesh, &[S(0), S(1)]));
            assert!(record.collectives().is_empty(), "cache {index}: {record}");
            assert_same(&ours, &decode(append, &|keys| keys).0, &format!("cache {index}"));
        }
    });
}

/// The usual ways to draw a token from logits `[batch, vocabulary]`.
const SAMPLERS: [fn(&Tensor) -> Tensor; 6] = [
    |logits| logits.softmax(-1, None).multinomial(1, false),
    |logits| logits.softmax(-1, None).multinomial(4, false),
    |logits| logits.softmax(-1, None).multinomial(70, true),
    |logits| {
        let (best, tokens) = logits.topk(5, -1, true, true);
        tokens.gather(-1, &best.softmax(-1, None).multinomial(1, true), false)
    },
    |logits| {
        let (sorted, tokens) = logits.softmax(-1, None).sort(-1, true);
        let kept = sorted.masked_fill(&(sorted.cumsum(-1, None) - &sorted).gt(0.6), 0.0);
        tokens.gather(-1, &kept.multinomial(1, false), false)
    },
    |logits| logits.masked_fill(&outside_top_p(logits), f64::NEG_INFINITY).softmax(-1, None).multinomial(1, false),
];

fn outside_top_p(logits: &Tensor) -> Tensor {
    let (sorted, tokens) = logits.sort(-1, false);
    let unlikely = sorted.softmax(-1, None).cumsum(-1, None).le(0.4);
    unlikely.scatter(-1, &tokens, &unlikely)
}

fn draws(mesh: &Mesh, logits: &Tensor, placements: &[Placement]) -> Vec<Vec<f64>> {
    tch::manual_seed(3);
    let logits = place(logits, mesh, placements);
    let draw = |sample: &fn(&Tensor) -> Tensor| flat(&no_gather(|| sample(&logits)));
    SAMPLERS.iter().map(draw).collect()
}

#[test]
fn sampling_gathers_no_logits_and_draws_alike_on_every_mesh() {
    // No two logits are equal, since `topk` may break ties differently.
    let logits = || values(&[5, 61], 0) + Tensor::arange(61, DOUBLE_CPU) * 1e-3;
    let expected = on_mesh(&[1], |mesh| draws(mesh, &logits(), &[R])).remove(0);
    for (sizes, placements) in [(&[2, 2][..], &[S(0), S(1)][..]), (&[3], &[S(1)]), (&[2], &[S(0)]), (&[2], &[R])] {
        on_mesh(sizes, |mesh| assert_eq!(draws(mesh, &logits(), placements), expected, "{placements:?}"));
    }
    on_mesh(&[3], |mesh| {
        let tied = values(&[5, 61], 1);
        assert_same(&no_gather(|| outside_top_p(&place(&tied, mesh, &[S(1)]))), &outside_top_p(&tied), "top-p");
    });
}

#[test]
fn draws_follow_their_weights() {
    const DRAWS: i64 = 20_000;
    let weights = || Tensor::from_slice(&[0.0f32, 1.0, 4.0, 0.0, 2.0, 3.0, 0.0]);
    on_mesh(&[2], |mesh| {
        let (row, rows) = (place(&weights(), mesh, &[S(0)]), place(&weights().repeat([DRAWS, 1]), mesh, &[S(1)]));
        let five = rows.multinomial(5, false).full_tensor().unwrap();
        // The classes that have a weight come first, each once.
        let first_four = five.narrow(1, 0, 4).sort(1, false).0;
        assert_eq!(first_four, Tensor::from_slice(&[1i64, 2, 4, 5]).repeat([DRAWS, 1]));
        for drawn in [row.multinomial(DRAWS, true), rows.multinomial(1, false), five.select(1, 0)] {
            let counts = drawn.full_tensor().unwrap().flatten(0, -1).bincount(None::<Tensor>, 7);
            let expected = weights() * (DRAWS / 10);
            // Five standard deviations at most.
            assert!(
                bool::try_from((&counts - &expected).abs().le_tensor(&(expected.sqrt() * 5)).all()).unwrap(),
                "{counts:?}"
            );
        }
    });
}

#[test]
fn the_fused_head_gives_chosen_tokens_log_probabilities_and_their_gradients() {
    let chosen = || (values(&[4, 6], 2) * 8).abs().to_kind(Kind::Int64);
    let leaves = || [values(&[4, 6, 5], 0), values(&[17, 5], 1)];
    on_mesh(&[2, 2], |mesh| {
        let plain = leaves().map(|it| it.set_requires_grad(true));
        let all = plain[0].matmul(&plain[1].tr()).log_softmax(-1, None);
        let expected = all.gather(-1, &chosen().unsqueeze(-1), false).squeeze_dim(-1);
        (&expected * values(&[4, 6], 3)).sum(None).backward();

        let [hidden, head] =
            [(0, [S(0), R]), (1, [R, S(0)])].map(|(it, at)| place(&plain[it], mesh, &at).set_requires_grad(true));
        let per_token = LossOptions::default().reduction(Reduction::None);
        let ours = no_gather(|| {
            let ours = -linear_cross_entropy(&hidden, &head, None, &chosen(), &per_token).unwrap();
            (&ours * values(&[4, 6], 3)).sum(None).backward();
            ours
        });
        assert_same(&ours, &expected, "log-probabilities");
        assert_same(&hidden.grad(), &plain[0].grad(), "the hidden states' gradient");
        assert_same(&head.grad(), &plain[1].grad(), "the head's gradient");
    });
}
