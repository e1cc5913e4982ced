from tests.support.video_fixtures import *  # noqa: F403
