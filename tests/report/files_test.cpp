#include <map>
#include <random>
#include <set>

#include <nlohmann/json.hpp>

#include "data/scratch.hpp"
#include "report/studies.hpp"

namespace millrace::test {
namespace {

using Json = nlohmann::json;

class Files : public ::testing::Test {
 protected:
  [[nodiscard]] std::string html_of(const Study& study) const {
    write_report(folder / "report.html", study);
    return read_file(folder / "report.html");
  }

  [[nodiscard]] Json events_of(const std::vector<Timeline>& steps,
                               const std::vector<std::string>& names = {}) const {
    write_trace(folder / "trace.json", steps, names);
    return Json::parse(read_file(folder / "trace.json")).at("traceEvents");
  }

  /// A study with `name` wherever a user's text can appear.
  static Study study_named(const std::string& name) {
    Study study = study_on_h100(models::by_name("mlp", {.image_size = 8}), {.stages = 2});
    for (Span& span : study.predicted->spans) {
      span.name = span.stream = name;
    }
    study.predicted->source = study.title = name;
    study.predicted->devices[0].exposed_transfer = study.predicted->step_seconds;
    study.settings = {{name, name}};
    study.device_names = study.reasons = {name, name};
    study.sweep = small_sweep();
    study.sweep[2].problem = study.sweep[3].schedule = name;
    return study;
  }

  ScratchFolder folder;
};

/// The name of the slice around an end of an arrow.
std::string slice_at(const Json& events, const Json& end) {
  for (const Json& event : events) {
    if (event["ph"] == "X" && event["tid"] == end["tid"] && event["ts"] < end["ts"] &&
        end["ts"] < event["ts"].get<double>() + event["dur"].get<double>()) {
      return event["cat"] == "transfer" ? "transfer" : event["name"].get<std::string>();
    }
  }
  return "nothing";
}

TEST_F(Files, ArrowsLeadFromAPassThroughItsTransferToTheNext) {
  const Json events =
      events_of({predict({{1, 1, 1, 0.5}}, {.stages = 2, .micro_batches = 1}).timeline});
  std::map<int, std::string> arrows;
  std::map<int, double> starts;
  for (const Json& event : events) {
    if (event["ph"] == "s") {
      arrows[event["id"]] = slice_at(events, event);
      starts[event["id"]] = event["ts"];
    } else if (event["ph"] == "f") {
      arrows.at(event["id"]) += " > " + slice_at(events, event);
      EXPECT_GT(event["ts"], starts.at(event["id"]));
    }
  }
  std::vector<std::string> found;
  for (const auto& arrow : arrows) {
    EXPECT_THAT(arrow.second, Not(HasSubstr("nothing")));
    found.push_back(arrow.second);
  }
  EXPECT_THAT(found, ::testing::IsSupersetOf(
                         {"0F0 > transfer", "transfer > 1F0", "1B0 > transfer", "transfer > 0B0"}));
}

TEST_F(Files, SlicesOfATrackNeverOverlapNorBeginBeforeZero) {
  // The transfers last longer than the passes between them.
  Timeline first =
      predict({{1, 1, 1, 2.5}}, {.stages = 3, .micro_batches = 6, .schedule = "gpipe"}).timeline;
  first.spans.front().begin = -7;
  Timeline second = first;
  second.start = first.start + first.step_seconds;
  std::map<int, double> ends;
  std::set<int> named;
  std::set<int> processes;
  std::size_t slices = 0;
  for (const Json& event : events_of({first, second})) {
    if (event["name"] == "thread_name") {
      named.insert(event["tid"].get<int>());
    } else if (event["ph"] == "X") {
      EXPECT_TRUE(named.contains(event["tid"].get<int>()));
      EXPECT_GE(event["ts"], ends[event["tid"]]);
      ends[event["tid"]] = event["ts"].get<double>() + event["dur"].get<double>();
      processes.insert(event["pid"].get<int>());
      ++slices;
    }
  }
  EXPECT_EQ(slices, 2 * (first.spans.size() + 1));
  EXPECT_EQ(processes.size(), 3 + 1);
  EXPECT_EQ(events_of({}), Json::array());
}

TEST_F(Files, NamesAddNoMarkup) {
  const std::string plain = html_of(study_named("plain"));
  const std::string html = html_of(study_named("</title><script>x</script>'\"&{}\xff\xc0\x80 é"));
  for (const char* mark : {"<", ">", "'", "\""}) {
    EXPECT_EQ(occurrences(html, mark), occurrences(plain, mark)) << mark;
  }
  EXPECT_EQ(
      occurrences(html, "&#60;script&#62;x&#60;/script&#62;&#39;&#34;&#38;{}\uFFFD\uFFFD\uFFFD é"),
      occurrences(plain, "plain") - occurrences(plain, "plain replicas"));
}

TEST_F(Files, AnyBytesGiveValidUtf8AndJson) {
  std::mt19937 random(5);
  const std::string bytes("\"\\\n\0a\x7f\x80\x90\xa0\xbf\xc2\xe0\xed\xf0\xf4\xff", 16);
  std::string name;
  for (int i = 0; i < 3000; ++i) {
    name += bytes[random() % bytes.size()];
  }
  const Study study = study_named(name + "\xf0\x9f");
  // Both dump and parse check the encoding.
  EXPECT_NO_THROW(static_cast<void>(Json(html_of(study)).dump()));
  EXPECT_FALSE(events_of({*study.predicted}, study.device_names).empty());

  const std::string kept = "a\"b\\c 層 🙂";
  EXPECT_THAT(events_of({*study_named(kept).predicted}).dump(), HasSubstr(Json(kept).dump()));
}

TEST_F(Files, TheReportOpensWithTheFindingAndLabelsWhatWasNotMeasured) {
  Study study = study_on_h100(models::by_name("resnet18", {}), {.split_before = {"layer4"}});
  std::string html = html_of(study);
  EXPECT_THAT(html, HasSubstr("<h1>" + findings(study).at(0)));
  EXPECT_THAT(html, HasSubstr("the times are an estimate"));
  for (const char* outside : {"http:", "https:", "src=", "href=", "url(", "<script", "simulated"}) {
    EXPECT_THAT(html, Not(HasSubstr(outside)));
  }

  study.measured = study.predicted;
  study.measured->measured = true;
  study.measured->step_seconds *= 2;
  study.simulated = true;
  html = html_of(study);
  EXPECT_THAT(html, HasSubstr("The GPUs are simulated"));
  const std::size_t predicted = html.find("<h3>Predicted");
  EXPECT_LT(html.find("<h3>Measured on simulated GPUs"), predicted);
  // On one scale, a step that is half as long is half as wide.
  EXPECT_THAT(html.substr(0, predicted), HasSubstr("class='z' x='6.36%' y='0' width='90.91%'"));
  EXPECT_THAT(html.substr(predicted), HasSubstr("class='z' x='6.36%' y='0' width='45.45%'"));
}

TEST_F(Files, TheReportStaysSmallForSixteenDevicesAnd256MicroBatches) {
  Study study = study_of_costs({{1, 1.1, 0.8, 0.1}},
                               {.stages = 16, .micro_batches = 256, .schedule = "zb-h1"});
  study.measured = study.predicted;
  const std::string html = html_of(study);
  EXPECT_LT(html.size(), 400'000);
  EXPECT_THAT(html, HasSubstr("magnified"));
}

TEST_F(Files, AnUnwritablePathIsRefused) {
  const Study study = study_of_costs({{1, 1, 1, 0}}, {.stages = 2});
  EXPECT_THROW(write_report(folder / "no/report.html", study), DataError);
  EXPECT_THROW(write_trace(folder.path(), {*study.predicted}), DataError);
}

}  // namespace
}  // namespace millrace::test
