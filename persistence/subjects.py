"""The subjects above messaging. They are loaded on first use, since their models are slow to build."""

from persistence.core.tables import Base
from persistence.history.entries import History
from persistence.history.lanes import ShardLanes
from persistence.history.records import HistoryEntry, NewEntry
from persistence.history.shards import RETENTION as HISTORY_RETENTION
from persistence.history.shards import Shards
from persistence.routing.bindings import Bindings
from persistence.routing.defaults import Defaults
from persistence.routing.deletion import DeletePreview
from persistence.routing.projects import Projects
from persistence.routing.records import (
    Account,
    Binding,
    DefaultRule,
    DeleteProof,
    NameRules,
    Project,
    ProjectSummary,
    Route,
    Scene,
    SideTopic,
)
from persistence.routing.routes import Accounts, Routes
from persistence.routing.scenes import Scenes
from persistence.routing.schedules.plans import Plans
from persistence.routing.schedules.records import Plan, PlanDetails, Run
from persistence.routing.schedules.recurrence import Daily, Every, Once, Weekly
from persistence.routing.schedules.runs import Runs
from persistence.routing.schedules.scheduler import RETENTION as RUN_RETENTION
from persistence.routing.side_topics import SideTopics
from persistence.routing.values import Anchor, Default, Feedback, SceneSettings, TurnSettings
from persistence.turns.decision import decide
from persistence.turns.journal import Turns
from persistence.turns.providers import Providers
from persistence.turns.records import (
    Attempt,
    Checkpoint,
    Dispatch,
    Evidence,
    Generation,
    Lineage,
    ProviderSession,
    Reconciled,
    RuntimeLease,
    Source,
    Turn,
)
from persistence.turns.retention import RETENTION as TURN_RETENTION
from persistence.turns.runtimes import Runtimes

# Whole only once every subject has declared its tables.
metadata = Base.metadata
