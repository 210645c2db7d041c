"""What is shown of the dual method: its penalty, and the gap that it has proven."""

from fedmocha.coordinator.report import Facts, Report
from fedmocha.core.figures import scientific


class DualReport(Report):
    while_training = ""

    def job_text(self) -> str:
        job = self.job
        if job.model == "auto":
            return self._after_loss("model to be chosen")
        parts = [f"{job.regularizer} regularizer"]
        if job.lam:
            parts.append(f"lam {scientific(job.lam)}")
        if job.kernel != "linear":
            parts.append(f"{job.kernel} kernel")
        return self._after_loss(*parts, f"{job.method} method")

    def outcome(self, result: Facts, cost: str) -> str:
        gap = result["gap"]
        proof = "no proven gap" if gap is None else f"a proven gap of {gap:.1e}"
        if result["primal"] is not None:
            proof = f"objective {result['primal']:.7g} with {proof}"
        verdict = "Converged" if result["converged"] else "Stopped short of the tolerance"
        return f"{verdict} after {cost}: {proof}"

    def settings(self, result: Facts) -> str:
        job = self.job
        parts = [f"Regularizer {job.regularizer}"]
        has_ridge = job.regularizer not in ("local", "global", "clustered")
        for name in ("lam", "ridge", "shared", "scale", "width"):
            value = getattr(job, name)
            if value is not None and (has_ridge or name != "ridge"):
                parts.append(f"{name} {value}" if isinstance(value, str) else f"{name} {value:.3g}")
        if job.trend:
            parts.append("with a trend")
        if trials := result["tuning"]["trials"]:
            parts.append(f"the best of {len(trials)} by cross-validation")
        return f"{', '.join(parts)}. {self.what_is_learned()}".strip()

    def what_is_learned(self) -> str:
        if not self.facts.get("tuned_again"):
            return ""
        return "The rows have a clock, so the delivered model's penalty was tuned on all rows."
