from tests.helpers import repository

scenes, routes, accounts, projects, bindings, side_topics, defaults, plans, runs = map(
    repository, ("scenes", "routes", "accounts", "projects", "bindings", "side_topics", "defaults", "plans", "runs")
)
