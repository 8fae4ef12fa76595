"""TensorBoard's HParams page, asked as its front end asks."""

from harness import SMALL, train
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups


def test_every_value_of_every_column_finds_its_runs():
    lines = [
        "algo.lr=0.1 algo.lr_final=null env.max_episode_steps=null env.kwargs.in_place=null",
        "algo.lr=0.2 algo.lr_final=0.01 env.max_episode_steps=2 env.kwargs.in_place=0",
        "algo.lr=0.3 algo.lr_final=0.02 env.max_episode_steps=9 env.kwargs.in_place=false",
    ]
    for number, line in enumerate(lines):
        train(f"{SMALL['a2c']} env=toy_envs:Counter total_steps=16 {line} run_dir=runs/{number}")
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("runs")
    events.Reload()
    plugin = base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(events, "runs"))
    asker = context.RequestContext(), backend_context.Context(plugin), ""
    infos = get_experiment.Handler(*asker, api_pb2.GetExperimentRequest()).run().hparam_infos
    columns = {info.name: info for info in infos}

    def count(name, value):
        request = api_pb2.ListSessionGroupsRequest(slice_size=9, allowed_statuses=range(4))
        request.col_params.add(hparam=name).filter_discrete.append(value)
        return list_session_groups.Handler(*asker, request).run().total_size

    for name in ("algo.lr_final", "env.max_episode_steps", "env.kwargs.in_place"):
        assert [count(name, value) for value in columns[name].domain_discrete] == [1, 1, 1]
    assert count("algo.lr", 0.2) == 1 and columns["algo.lr"].domain_interval.max_value == 0.3
    assert columns["env.max_episode_steps (number)"].domain_interval.max_value == 9
