"""What holds for every algorithm."""

import pytest
from harness import SMALL, Parts

OPTIONS = {
    "ppo": "entropy_coef=0.1 value_coef=2 clip_range=0.001 value_clip_range=0.001 target_kl=1e-9 "
    "critic_lr=1e-5 squash=true gae_lambda=0.1 gamma=0.5 lr_schedule=cosine "
    "gsde=true recompute_advantage=true bounds_coef=1 normalize_advantage=false lr_schedule=adaptive "
    "optimizer=rmsprop max_grad_norm=null share_torso=true initial_log_std=-1 optimizer_eps=0.1",
    "a2c": "normalize_advantage=true batch_size=4 entropy_coef=0.1 gsde=true",
    "sil": "imitation_updates=1 imitation_entropy_coef=1 imitation_value_coef=1 advantage_clip=null priority_alpha=0.1 "
    "priority_beta=1",
    "td3": "critic_lr=0.01 num_critics=3 actor_delay=1 target_noise=1 target_noise_clip=0.01 noise=ou "
    "noise_sigma=0.5 n_step=3 prioritized=true tau=0.5 max_grad_norm=0.01",
    "sac": "alpha=0.1 learn_alpha=false target_entropy=5 critic_lr=0.01 n_step=3 prioritized=true",
    "dqn": "loss=squared double=true target_every=1000 epsilon_span=5 tau=0.1 n_step=2",
}


@pytest.mark.parametrize("algo", OPTIONS)
def test_every_option_changes_what_is_learned(algo):
    def weights(option=""):
        env = "env.kwargs.action=box" if algo != "dqn" else "algo.target_every=8"
        parts = Parts(f"{SMALL[algo]} env=toy_envs:Strict {env} env.backend=sync total_steps=64 algo.lr=0.05 {option}")
        if algo == "ppo":
            parts.algorithm.network.head.mean.bias.data.fill_(1.5)  # beyond the soft bound
        parts.iterate(64 // (parts.plan.algo.horizon * parts.plan.num_envs))
        return parts.weights()

    plain = weights()
    assert plain.equal(weights())
    assert [option for option in OPTIONS[algo].split() if plain.equal(weights(f"algo.{option}"))] == []


def test_two_optimisers_cannot_share_a_weight():
    algorithm = Parts(SMALL["a2c"]).algorithm
    with pytest.raises(ValueError, match="only one optimiser"):
        algorithm.optimize(algorithm.network.critic_parameters())
