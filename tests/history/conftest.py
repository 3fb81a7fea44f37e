from tests.helpers import repository

history, shards = map(repository, ("history", "shards"))
