"""The tuned constants of training, each with its meaning.

They are below all packages because policies, too, say how they are trained. States, inputs and
outputs are in units of their sizes on the task, and costs in units of a typical episode's. A "step
size" is how far a number moves in one step of Adam at a rate of 1.
"""

from typing import NamedTuple

# Data
POOL = 2048  # Episodes that are drawn once, and from which all others are picked.
CORNERS = 128  # Of the pool's episodes, the last so many are at the corners of `vary`.
BATCH = 64  # Episodes in a gradient step.
EPOCH = 25  # Gradient steps between two validations.
VALIDATION = 384  # Fixed episodes on which candidates are compared.
EXPLORATION = 128  # Further episodes, with noise on their inputs, that supply starts and segments.
EXPLORATION_NOISE = 0.5  # The largest standard deviation of that noise.
TOURNAMENT = 12  # A quarter of the starts are each the costliest of so many.
FARTHEST_START = 4.0  # A visited state that is farther from the goal is not used as a start.
DIVERGED = 300.0  # An episode that is this far from the goal is stopped.
FINAL_EPISODES = 1000  # Fresh episodes on which the result is evaluated.
MOST_BYTES = 4e9  # The memory that the records of validation may take.
FLOAT32_ERROR = 1e-3  # float32 serves if it resolves a sample's motion and the cost to this share.

# The optimiser
MOMENTUM, SECOND_MOMENTUM = 0.8, 0.97  # Adam's decay rates.
LARGEST_GRADIENT = 1.0  # The norm at which a step's gradient is clipped.
LARGEST_COTANGENT = 5.0  # The norm at which an episode's gradient is clipped, back through time.
LEAST_DISCOUNT = 0.5  # However short the horizon, a sample keeps this share of that gradient.
PREDICTION_RATE = 1e-2  # Adam's rate for the prediction losses.
PREDICTION_ENOUGH = 0.1  # Below this error, that rate falls with its square root.
PREDICTION_WARM_UP = 0.1  # The share of that rate in the first epoch.

# The rollout loss
SETTLING_RADIUS = 0.1  # The settling cost is quadratic within this distance, and then logarithmic.
TERMINAL_KNEE = 0.1  # The same for the terminal cost-to-go, which holds only near the goal.
LOAD_SHARE = 0.15  # Under a load, a start counts more the nearer it is, down to this share.
EPISODE_KNEE = 4.0  # Beyond this cost an episode counts by its logarithm.
TYPICAL_CAP = 10.0  # In the typical cost, no episode counts for more than so many medians.
DIVERGED_COST = 30.0  # In validation, a diverged episode costs at least so many medians.

# The stability losses
MOST_CORNERS = 8  # Corners of `vary` and `references` at which each candidate is checked.
SAME_EQUILIBRIUM = 1.5  # An equilibrium within this distance counts as the goal's.
FLOOR = {"gain_db": 6.0, "phase_deg": 35.0}  # What training aims for unless it is told otherwise.
FREQUENCIES = 64  # At which each step watches the loop for its margins.
BRISK = 6.0  # A mode that decays by so many e-folds in an episode is kept that fast.
MARGIN_HEADROOM = 1.06  # Training aims this factor past each required margin.
MARGIN_GROWTH, MARGIN_DECAY = 1.3, 0.95  # An epoch's factors on their weight, if missed and if met.
MARGIN_WEIGHTS = (0.3, 100.0)  # The bounds on that weight, which starts at 1.
FLOOR_WEIGHT = 5.0  # The upper bound where only the floor is missed, which may be out of reach.
DETUNING_PENALTY = 10.0  # On the logarithm of a first design's cost, times the missing share.
FAST_MODE_RADIUS = 0.95  # What the radius of C B K_D must stay below, by default.
FAST_MODE_HEADROOM = 0.95  # Training aims at this share of it.
FAST_MODE_WEIGHT = 3.0  # The weight of the excess.
FAST_MODE_POINTS = 16  # Visited states at which it is taken in each step.

# Margins in the nonlinear loop
GATE_RADII = (0.01, 0.5)  # The least and the most distance at which a network's gate opens.
GATE_EVIDENCE = 0.4  # An observer's gate opens no more than for this share of what outputs show.
GATE_SHUT = 0.003  # It ignores the ways in which goals move by more than this share of that.
FARTHEST_BESIDE = 1.0  # How far from the goal the policy's slope must keep the margins.
RARELY_LIMITED = 0.02  # A linear plant whose limits act in no more episodes gets a linear policy.
STRESSED = 16  # Episodes of a batch that run with another gain or a delay.
STRESS_SHARES = (0.5, 1.0)  # Between which shares of the required margin that lies.
STRESS_WEIGHT, STRESS_GROWTH = 0.3, 4.0  # Their first weight, and its factor after a failed test.
MOST_STRESS = 5.0  # The bound on that weight.
LONGEST_LAG = 64  # The most samples of delay that stand for a phase margin.
TESTED_PLACES = (0, 3, 12)  # The ranks of the iterates that are tested, until one passes.

# A required response
RESPONSE_HEADROOM = 1.05  # Training aims this factor past each figure.
RESPONSE_WEIGHT, RESPONSE_WEIGHTS = 0.3, (0.03, 30.0)  # The first weight of each, and its bounds.
RESPONSE_GROWTH = 1.6  # An epoch's factor on it, for as long as the figure is missed.
INSIDE_BAND = 0.7  # An error costs nothing below this share of what is allowed.

# The prediction losses
SEGMENTS, SEGMENT_LENGTH = 64, 8  # Stretches of episodes in a step, and their samples.
SEGMENT_PREFERENCE = 20.0  # A segment's chance grows with its change of cost, up to so many means.
CONSISTENCY = 0.05  # The weight of predicting the latent state, beside that of predicting costs.
PREDICTION_KNEE = 10.0  # A segment with a larger error counts by its logarithm.
GOOD_PREDICTION = 0.25  # The model's squared error, over that of guessing that the cost stays.
POOR_PREDICTION = 0.35  # The search goes on for as long as that error is above this.

# Step sizes of a latent LQR
LOCAL_STEP = 0.3  # The share for what decides the linearisation at the goal; 1 if margins fail.
LOCAL_STEP_OPTIMAL = 0.1  # The same where the start is the optimal regulator there.
LOCAL_STEP_ESTIMATED = 0.03  # The same behind a feature extractor, whose slope is uncertain.
LEAST_GAIN_STEP = 0.03  # Added to each gain's own size, so that zeros can move.
FADE_STEP = OBSERVER_STEP = 0.3  # Relative: for the linear part's fading, and an observer's gain.
RESTRAINTS = (0.5, 20.0)  # An integral's first, where a load moves the input; where it does not.
KNOWN_STEP = 0.1  # In prediction: for what the local model already knows.
KNOWN_STEP_OBSERVER = 0.003  # The same if the encoder runs on the model, and shares its errors.
COST_STEP = 0.1  # In prediction: for the model's input weight, and its linear and constant cost.
FEATURE_STEP = 0.3  # In prediction: for the encoder's own numbers.
SPARE_DECAY = 0.1  # Spare latent coordinates decay at no less than this share of the loop's pace.

# Fitting a feature extractor to pictures
VISION_EPISODES, VISION_BATCH, VISION_STEPS = 256, 128, 6000  # Its episodes, batch and steps.
VISION_RATE, VISION_SECOND_MOMENTUM = 1e-2, 0.99  # Adam's peak rate, and its second decay rate.
VISION_WARM_UP = 40  # The rate rises over one in so many of the steps.
VISION_NOISE = 0.7  # The largest standard deviation of the noise on those episodes' inputs.
VISION_SCATTER = 0.3  # How far states are moved aside, as a share of their range.
VISION_FLOOR = 0.3  # States near the goal are drawn with this share of the mean preference.
VISION_OUTLIER = 30.0  # States beyond so many ranges are left out.
VISION_KNEE = 0.01  # A larger error counts by its size and not its square, so that none dominates.
VISION_SLOPE_WEIGHT = 0.1  # The weight of the slope at the goal, which is the loop's gain there.
VISION_WEIGHT_SIZE = 0.3  # The size of the first and last layer's initial weights.

# Comparing candidates
CLOSE = 0.1  # The search presses until episodes end this near. Any nearer is the cost's choice.
CLOSE_ENOUGH = 0.985  # The share of close episodes at which it stops pressing.
ARRIVED = 0.97  # The share of episodes that must arrive for a way to the goal to count as found.
HAS_WAY = 0.8  # With this share of close episodes, a policy that meets the floor beats any other.
SETTLES = 0.97  # And with this share, it beats any that has fewer.
HOPELESS = 0.1  # With a smaller share of close episodes, noise or the horizon allows no more.
NOISE_DEVIATIONS = 4.0  # An episode has arrived within so many of the local LQR's deviations.
STRAY_PENALTY = 3.0  # Added to the factor on a candidate's cost, times the share that strays.
FAR_PENALTY, FAR_SHARE = 2.0, 0.98  # Likewise, times the lack of close episodes below that share.
MARGIN_PENALTY = 3.0  # Likewise, times the missing share of a margin; and once more if unstable.
SETBACK = 0.015  # An epoch is taken back if it leaves a candidate this much worse than its best.
STRESS_SETBACK = 0.15  # The same while it is being trained for margins that failed their test.

# The search
IMPROVING_EPOCHS, EXPLORING_EPOCHS, SELECTING_EPOCHS = 6, 6, 10  # The lengths of its phases,
REFINING_EPOCHS, ADAPTING_EPOCHS = 16, 4  # at an `effort` of 1.
EXTENSIONS = 6  # How often it goes on with a result that is nearly good enough; else half.
RETRIES = 2  # How often it goes on after the final check has found a new worst case.
COOLING = 0.05  # In a refining phase the rate falls geometrically to this share.
NO_GAIN, LITTLE_GAIN = 0.002, 0.01  # Gains on the start for which it is kept, or counts as optimal.
LINEAR_SHRINK, LINEAR_TOLERANCE = 10.0, 0.02  # A loop is linear if its cost scales as the square.
PROMISING = 0.5  # The share of arrivals at which no bolder round is tried.
WORTH_PULLING = 0.3  # The share of arrivals above which an extension pulls towards the goal.
AMPLIFICATION, AMPLIFICATIONS = 1.5, 3  # The network's action is scaled up by this, so often,
AMPLIFICATION_GAIN = 1e-3  # for as long as that gains this share of the cost.


class Recipe(NamedTuple):
    """How a candidate trains.

    Attributes:
        rate: Adam's rate.
        forgetting: by how many e-folds over an episode the gradient is damped on its way back.
        settling: the weight of a cost that keeps pulling in where a quadratic one has gone flat.
        fade: the inverse of the distance at which a linear law hands over to a network.
        spread: how widely the extra starts scatter.
        perturbation: the size of a random change of the policy before it starts, in step sizes.
        leak: the share of the gradient that passes a limit, if it leads back inside.
        widening: a factor on the size of the zone in which the linear law acts alone.
    """

    rate: float = 1e-2
    forgetting: float = 0.0
    settling: float = 0.0
    fade: float = 0.0
    spread: float = 0.0
    perturbation: float = 0.0
    leak: float = 0.3
    widening: float = 1.0

    def refinements(self) -> tuple["Recipe", "Recipe"]:
        """Nearer to the gradient of the user's own cost, now that a way to the goal is known."""
        if not self.forgetting:
            return self._replace(leak=0.0), self._replace(leak=0.0, rate=2 * self.rate)
        plain = self._replace(spread=0.0, settling=self.settling / 2, leak=0.0)
        return (
            plain._replace(forgetting=0.7 * self.forgetting, rate=2e-2),
            plain._replace(forgetting=0.3 * self.forgetting, rate=5e-3),
        )

    def extensions(self, pull: bool, failures: int, far: bool) -> tuple["Recipe", "Recipe"]:
        """At this rate and at a tenth of it, pulling harder towards the goal if asked to.

        After `failures` of the tested margins, one keeps the network farther from the goal. But if
        the linear law does not reach as `far` as the starts, it seeks a way there under stress.
        """
        recipe = self._replace(settling=2 * self.settling + 0.2) if pull else self
        if failures:
            seeking = {"forgetting": max(self.forgetting, 4), "leak": 0.3, "spread": 0.3}
            other = seeking if far else {"widening": 2.0 ** min(failures, 3)}
            return recipe._replace(rate=1e-2), recipe._replace(rate=1e-2, **other)
        return recipe, recipe._replace(rate=self.rate / 10)


GENTLE = (Recipe(rate=3e-3), Recipe(forgetting=2, fade=0.03))
"""For a start whose episodes already arrive."""

ADAPTING = Recipe(rate=4e-3, forgetting=2, settling=0.05, leak=0.0)
"""For a start that was pretrained on a surrogate task."""

ROUNDS = (
    (
        Recipe(forgetting=6, settling=0.1, fade=0.3),
        Recipe(forgetting=5, settling=0.1, fade=1, rate=2e-2),
        Recipe(forgetting=3, settling=0.2, fade=0.2),
        Recipe(forgetting=4, fade=0.05),
    ),
    (
        Recipe(forgetting=1, settling=1, fade=0.3, spread=1, perturbation=0.1),
        Recipe(forgetting=4, settling=1, fade=1, spread=0.5, perturbation=0.1),
        Recipe(forgetting=12, settling=0.5, fade=0.1, spread=0.3),
        Recipe(forgetting=0, settling=0.5, fade=0.03, spread=0.3, rate=3e-3),
    ),
    (
        Recipe(forgetting=2, settling=3, fade=1, spread=1, perturbation=0.3),
        Recipe(forgetting=6, settling=3, fade=0.3, spread=1, perturbation=0.3),
        Recipe(forgetting=3, settling=1, fade=3, spread=2, perturbation=0.1, rate=5e-3),
        Recipe(forgetting=8, settling=0.3, fade=0.2, perturbation=0.2, rate=2e-2),
    ),
)
"""For a start whose episodes do not. Each round is bolder, and runs only if the last failed."""
