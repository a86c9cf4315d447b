"""Builds and runs the Java programs."""

import functools
import os
import subprocess
from pathlib import Path

from .inbox import TIMEOUT_S

INTEROP = Path(__file__).parents[1]
PROGRAMS = INTEROP / "java"
EXAMPLES = INTEROP.parents[1] / "examples" / "java"

BUILD_CLASSPATH_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath"
# The first build on a machine downloads Maven's plugins and all of Spring.
MAVEN_TIMEOUT_S = 600
# These programs run for only seconds, so optimize for start-up time.
JVM_FLAGS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


def build_java_command(project, main_class, *arguments):
    """Returns the command that runs `main_class`. Builds the Maven `project` on first use."""
    return ["java", *JVM_FLAGS, "-cp", _build_classpath(project), main_class, *arguments]


def run_maven(project, *arguments):
    """Runs Maven in a project, and returns the lines it printed."""
    command = ["mvn", "--quiet", "--batch-mode", "--file", project, *arguments]
    return run_command(command, MAVEN_TIMEOUT_S)


def run_command(command, timeout_s=TIMEOUT_S):
    """Runs a command that must succeed, and returns the lines it printed."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, encoding="utf-8", timeout=timeout_s, check=False
    )
    assert result.returncode == 0, f"{command[0]} exited with {result.returncode}:\n{result.stdout}"
    return result.stdout.splitlines()


@functools.cache
def _build_classpath(project):
    jars = project / "target" / "classpath"
    run_maven(project, "compile", BUILD_CLASSPATH_GOAL, f"-Dmdep.outputFile={jars}")
    return os.pathsep.join([str(project / "target" / "classes"), jars.read_text()])
